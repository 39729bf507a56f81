"""Runs the demo's job with other overrides, and holds the record against what the trainer used."""

import json
import sys
import tempfile
from pathlib import Path

from rollscope.demo.processes import Processes
from rollscope.queries import Store
from rollscope.queries.conversation.trained_tokens import trained_sequences
from support.runs import tuples

TRAINING_PATIENCE = 600
PPO = [
    "algorithm.adv_estimator=gae",
    "critic.enable=True",
    "critic.strategy=fsdp2",
    "critic.model.path=${actor_rollout_ref.model.path}",
    "critic.model.use_remove_padding=False",
    "+critic.model.override_config.attn_implementation=sdpa",
    "critic.ppo_mini_batch_size=4",
    "critic.ppo_micro_batch_size_per_gpu=4",
]


def train(job, overrides):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, Processes(job.files) as processes:
        env = job.environment(Path(scratch))
        env["VERL_USE_EXTERNAL_MODULES"] += ",support.trainer_probe"
        env |= {"PYTHONPATH": str(Path(__file__).parents[1]), "TRAINER_PROBE": str(job.files / "probe.jsonl")}
        processes.start("lake", [sys.executable, "-m", "rollscope.demo.lake_server", str(job.lake_port), "0"])
        verl = processes.start("verl", [*job.command(), *overrides], env)
        assert verl.wait(TRAINING_PATIENCE) == 0, processes.log("verl").read_text()[-5000:]


def assert_updates_are_the_trainers(job):
    """Exactly, for every trained token: its id, its advantage and its logprob."""
    used = []
    for row in map(json.loads, (job.files / "probe.jsonl").read_text().splitlines()):
        tokens = zip(row["response_mask"], row["responses"], row["advantages"], row["old_log_probs"], strict=True)
        if not row["group"].startswith("pad"):
            used.append((row["group"], [tuple(values) for mask, *values in tokens if mask]))
    recorded, store = [], Store(job.run)
    for *key, group in tuples(job.run, "SELECT run, trajectory_id, group_id FROM trajectories WHERE NOT validate"):
        for sequence in trained_sequences(store, *key):
            tokens = zip(sequence.mask, sequence.ids, sequence.advantages, sequence.trainer_logprobs, strict=True)
            recorded.append((group, [tuple(values) for mask, *values in tokens if mask]))
    assert any(advantage for _, tokens in used for _, advantage, _ in tokens)
    assert sorted(recorded) == sorted(used)
