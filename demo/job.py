"""The demo's verl job: its input files, its overrides and its environment."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollscope.demo import lake, teacher
from rollscope.demo.private_ray import ray_environment
from rollscope.integrations.verl.options import MANAGER, MANAGER_KEY

PROJECT = "demo"
PROMPTS_PER_STEP = 4
ROLLOUTS_PER_PROMPT = 4
STALL_SECONDS = 25
STUCK_AFTER_SECONDS = 8  # Well below the default, so that the stall need not be long.


@dataclass(frozen=True)
class Job:
    runs: Path
    name: str
    model: Path
    steps: int
    lake_port: int
    learning_rate: float = 2e-4

    @property
    def run(self) -> Path:
        return self.runs / PROJECT / self.name

    @property
    def files(self) -> Path:
        """The job's inputs, its logs and verl's own dumps."""
        return self.run / "demo"

    @property
    def weights(self) -> Path:
        return self.model / "model.safetensors"

    def write_inputs(self) -> None:
        self.files.mkdir(parents=True, exist_ok=True)
        distances = lake.distances_to_goal()
        rows = [_dataset_row(index, cell) for index, cell in enumerate(c for c in lake.ICE if distances[c] >= 3)]
        pq.write_table(pa.Table.from_pylist(rows), self.files / "train.parquet")
        pq.write_table(pa.Table.from_pylist(rows[:PROMPTS_PER_STEP]), self.files / "val.parquet")
        tool = {
            "class_name": "rollscope.integrations.verl.TracedMCPTool",
            "config": {"type": "mcp", "timeout": 120, "session": "trajectory"},
            "mcp": {"mcp_servers_config_path": str(self.files / "mcp_servers.json")},
        }
        loop = {
            "name": "tool_sliding_window_agent",
            "_target_": "rollscope.integrations.verl.ToolSlidingWindowAgentLoop",
            "compress_when_m_observations": 3,
            "keep_last_n_observations": 1,
            "replacing_text": teacher.PLACEHOLDER,
        }
        servers = {"mcpServers": {"lake": {"url": f"http://127.0.0.1:{self.lake_port}/mcp"}}}
        for name, content in {
            "mcp_servers.json": servers,
            "tools.yaml": {"tools": [tool]},
            "loops.yaml": [loop],
        }.items():
            (self.files / name).write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")

    def command(self) -> list[str]:
        actor, rollout = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
        recording = {
            f"+{MANAGER_KEY}": MANAGER,
            "+rollscope.dir": self.runs,
            "+rollscope.stuck_after": STUCK_AFTER_SECONDS,
        }
        training = {
            "algorithm.adv_estimator": "grpo",
            "data.train_files": self.files / "train.parquet",
            "data.val_files": self.files / "val.parquet",
            "data.train_batch_size": PROMPTS_PER_STEP,
            "data.max_prompt_length": 128,
            "data.max_response_length": 512,
            "actor_rollout_ref.model.path": self.model,
            f"{actor}.optim.lr": self.learning_rate,
            f"{actor}.ppo_mini_batch_size": PROMPTS_PER_STEP,
            f"{actor}.ppo_micro_batch_size_per_gpu": 4,
            f"{rollout}.n": ROLLOUTS_PER_PROMPT,
            f"{rollout}.log_prob_micro_batch_size_per_gpu": 4,
            f"{rollout}.multi_turn.enable": True,
            f"{rollout}.multi_turn.tool_config_path": self.files / "tools.yaml",
            f"{rollout}.multi_turn.max_assistant_turns": teacher.MAX_TURNS,
            f"{rollout}.agent.agent_loop_config_path": self.files / "loops.yaml",
            f"{rollout}.agent.default_agent_loop": "tool_sliding_window_agent",
            "reward.custom_reward_function.path": "pkg://rollscope.demo.reward",
            "trainer.project_name": PROJECT,
            "trainer.experiment_name": self.name,
            "trainer.total_training_steps": self.steps,
            "trainer.total_epochs": self.steps,
            "trainer.val_before_train": False,
            "trainer.test_freq": 3,
            "trainer.save_freq": -1,
            "trainer.resume_mode": "disable",
            "trainer.logger": ["console"],
            "trainer.rollout_data_dir": self.files / "verl_train_dump",
            "trainer.validation_data_dir": self.files / "verl_validation_dump",
            "hydra.run.dir": self.files / "hydra",
        }
        on_a_cpu = {
            "data.dataloader_num_workers": 0,
            "actor_rollout_ref.model.use_remove_padding": False,
            "actor_rollout_ref.model.enable_gradient_checkpointing": False,
            "+actor_rollout_ref.model.override_config.attn_implementation": "sdpa",
            f"{actor}.strategy": "fsdp2",
            f"{rollout}.name": "cpu",
            f"{rollout}.tensor_model_parallel_size": 1,
            f"{rollout}.agent.num_workers": 1,
            "reward.num_workers": 1,
            "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
            "trainer.device": "cpu",
            "trainer.nnodes": 1,
            "trainer.n_gpus_per_node": 1,
            "ray_kwargs.ray_init.num_cpus": 8,  # logical ones, which verl reserves and hardly uses
            "+ray_kwargs.ray_init.num_gpus": 1,
            "+ray_kwargs.ray_init.address": "local",
            "+ray_kwargs.ray_init.include_dashboard": False,
            "+ray_kwargs.ray_init.object_store_memory": 200_000_000,
        }
        overrides = [f"{key}={_hydra_value(value)}" for key, value in (recording | training | on_a_cpu).items()]
        return [sys.executable, "-m", "verl.trainer.main_ppo", *overrides]

    def environment(self, scratch: Path) -> dict[str, str]:
        return ray_environment(scratch) | {
            "ROLLSCOPE_DEMO_WEIGHTS": str(self.weights),
            "VERL_USE_EXTERNAL_MODULES": "rollscope.demo.cpu_platform",
            "VERL_PLATFORM": "cpu",
            "VERL_ENGINE_DEVICE": "cuda",  # The FSDP engine is registered under this name.
            "TORCHDYNAMO_DISABLE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }


def _dataset_row(index: int, start: lake.Cell) -> dict[str, object]:
    return {
        "data_source": "frozen_lake",
        "prompt": [{"role": "user", "content": lake.task(start)}],
        "reward_model": {"ground_truth": lake.WON},
        "extra_info": {"index": index, "tools_kwargs": {"move": {"create_kwargs": {"meta": {"start": start.name}}}}},
    }


def _hydra_value(value: object) -> str:
    """Quoted, since a path may hold a space, a comma or an equals sign."""
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)
