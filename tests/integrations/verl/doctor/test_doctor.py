"""Each mistake on a real verl config. Where verl fails too, the test shows that it does."""

import asyncio
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import hydra
import pytest
import ray
import torch
import verl
from hydra.errors import ConfigCompositionException, InstantiationException
from tensordict import TensorDict
from verl.experimental.agent_loop.tool_parser import ToolParser
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.utils.dataset.rl_dataset import collate_fn

from rollscope.demo.job import Job as DemoJob
from rollscope.integrations.verl import versions
from rollscope.integrations.verl.doctor.checks import examine
from rollscope.integrations.verl.doctor.composition import Source
from rollscope.integrations.verl.options import MANAGER_KEY
from support.any_verl import since_verl, stock_worker
from support.mcp_tools import TestServer, mcp_entry
from support.runs import rollscope
from support.scripted import ScriptedServer, call, load_tokenizer, make_batch
from support.verl_parts import loop_entry, native_tool

ROOT = Path(__file__).parents[4]
VLLM = "+R.engine_kwargs.vllm"
PPO = {"algorithm.adv_estimator": "gae"}
CRITIC_FROM_ACTOR = {"critic.model.path": "${actor_rollout_ref.model.path}"}
SCORED = {"data_source": "openai/gsm8k", "reward_model": {"ground_truth": "1"}}
LEGACY = {"trainer.use_v1": False} if versions.VERSION >= (0, 9) else {}
QWEN_CODER_CALL = (
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)


def compose(overrides):
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return hydra.compose("ppo_trainer", overrides)


def validate(overrides):
    config = compose(overrides)
    validate_config(config, need_reference_policy(config), need_critic(config))


def errors(report):
    return [(result.message, *result.fix) for result in report.at("error")]


def only_error(report):
    (error,) = report.at("error")
    return error


def with_template(job, text):
    return {"actor_rollout_ref.model.custom_chat_template": "'" + text + "'"}


async def first_prompt_in_verl(job, overrides):
    server = ScriptedServer(job.model, {"": ["Done."]})
    await stock_worker(compose(overrides), server).generate_sequences(make_batch(["Task 0."]))
    return server.tokenizer.decode(next(iter(server.prompts.values()))[0])


async def test_a_sound_job_shows_nothing_but_the_prompt_that_verl_sends(job, tmp_path):
    report = await asyncio.to_thread(job.examine)
    assert report.at("error") == report.at("warning") == []
    assert "echo" in report.prompt
    assert report.prompt == await first_prompt_in_verl(job, job.overrides())
    assert not (tmp_path / "default-runs").exists()
    assert not ray.is_initialized()


@pytest.mark.parametrize(
    ("changes", "fix", "verl_says"),
    [
        ({"A.ppo_micro_batch_size_per_gpu": None}, "A.ppo_micro_batch_size_per_gpu=4", r"\[actor\] Please set"),
        ({"R.log_prob_micro_batch_size_per_gpu": None}, "R.log_prob_micro_batch_size_per_gpu=4", "rollout] Please set"),
        ({"A.use_kl_loss": True}, "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=4", "ref] Please set"),
        (PPO | CRITIC_FROM_ACTOR, "critic.ppo_micro_batch_size_per_gpu=4", "critic] Please set"),
        ({"data.train_batch_size": 9}, "data.train_batch_size=8", r"\(18\) must be divisible"),
        ({"A.ppo_mini_batch_size": 16}, "A.ppo_mini_batch_size=8", "must be >= actor.ppo_mini_batch_size"),
    ],
    ids=["actor", "rollout", "reference", "critic", "not divisible", "mini-batch"],
)  # fmt: skip
def test_batch_sizes(job, changes, fix, verl_says):
    assert only_error(job.examine(changes)).fix == (job.expand(fix),)
    with pytest.raises(Exception, match=verl_says):
        validate(job.overrides(changes))


def test_a_dataset_smaller_than_a_batch(job):
    changes = {"data.train_files": job.write_rows("few", 5), "data.dataloader_num_workers": 0}
    error = only_error(job.examine(changes))
    assert "5 training rows" in error.message
    assert error.fix[:2] == ("data.train_batch_size=4", job.expand("A.ppo_mini_batch_size=4"))

    trainer = object.__new__(RayPPOTrainer)
    trainer.config, trainer.tokenizer, trainer.processor = (
        compose(job.overrides(changes)),
        load_tokenizer(job.model),
        None,
    )
    with pytest.raises(AssertionError, match="Train dataloader is empty"):
        trainer._create_dataloader(None, None, collate_fn, None)


def test_a_key_that_does_not_exist_gets_the_nearest(job):
    slips = {
        "R.multi_turn.max_asistant_turns=3": "R.multi_turn.max_assistant_turns=3",
        "rollout.temperature=0.5": "R.temperature=0.5",
        "R.engine_kwargs.vllm.seed=1": "+R.engine_kwargs.vllm.seed=1",
        "+trainer.nnodes=1": "trainer.nnodes=1",
        "trainer.logger=console,wandb": "trainer.logger=[console,wandb]",
        "+R.temprature=0.5": "R.temperature=0.5",
    }
    report = job.examine(None, *map(job.expand, slips), "+data.shufle=False", "+data.my_own=1")
    assert sorted(fix for error in report.at("error") for fix in error.fix) == sorted(map(job.expand, slips.values()))
    assert [warning.fix for warning in report.at("warning")] == [("data.shuffle=False",)]

    with pytest.raises(ConfigCompositionException):
        compose([job.expand("R.multi_turn.max_asistant_turns=3")])
    with pytest.raises(InstantiationException, match="temprature"):
        omega_conf_to_dataclass(compose(job.overrides({"+R.temprature": 0.5})).actor_rollout_ref.rollout)


def test_a_critic_with_no_usable_model(job):
    changes = PPO | {"critic.ppo_micro_batch_size_per_gpu": 2}
    assert only_error(job.examine(changes)).fix == (f"critic.model.path={job.model}",)
    path = compose(job.overrides(changes)).critic.model.path
    with pytest.raises(Exception, match="deepseek-llm-7b-chat"):
        verl.workers.config.HFModelConfig(path=path)


def test_tools_with_the_single_turn_loop(job):
    changes = {"R.agent.default_agent_loop": None}
    report = job.examine(changes)
    assert only_error(report).fix == (job.expand("R.agent.default_agent_loop=tool_agent"),)
    assert report.prompt == asyncio.run(first_prompt_in_verl(job, job.overrides(changes)))
    assert "echo" not in report.prompt


def test_a_template_that_ignores_tools(job):
    changes = with_template(job, "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}")
    report = job.examine(changes)
    assert "ignores tools" in only_error(report).message
    assert "writes no tool calls" in report.at("unchecked")[-1].message
    assert "echo" not in asyncio.run(first_prompt_in_verl(job, job.overrides(changes)))


def test_a_format_that_does_not_match_the_template(job):
    assert only_error(job.examine({"R.multi_turn.format": "qwen3_coder"})).fix == (
        job.expand("R.multi_turn.format=hermes"),
    )
    tokenizer = load_tokenizer(job.model)
    parser = ToolParser.get_tool_parser("qwen3_coder", tokenizer)
    assert asyncio.run(parser.extract_tool_calls(tokenizer.encode(call("echo")), []))[1] == []


def test_rows_that_name_unknown_tools_or_loops(job):
    extra_info = {"tools_kwargs": {"echo": {"a": 1}, "ecko": {"a": 1}}, "tool_selection": ["echo", "search"]}
    rows = job.write_rows("odd", agent_name="tool_agnet", extra_info=extra_info)
    found = "\n".join(message for message, *_ in errors(job.examine({"data.train_files": rows})))
    assert len(found.splitlines()) == 3
    assert "16 rows have 'tool_agnet' as their agent_name, and no loop has that name. Did you mean tool_agent?" in found
    assert "16 rows name the tool ecko" in found
    assert "16 rows name the tool search" in found

    async def roll_out():
        worker = stock_worker(compose(job.overrides()), None)
        await worker.generate_sequences(make_batch(["go"], agent_name=["tool_agnet"]))

    with pytest.raises(AssertionError, match="tool_agnet not registered"):
        asyncio.run(roll_out())


def test_each_mcp_server_and_the_quiet_defaults(job, http_server):
    servers = {"up": http_server.entry, "down": TestServer("http").entry | {"headers": {"X-Key": "a-secret-value-1"}}}
    changes = {
        "R.multi_turn.tool_config_path": job.write("mcp.yaml", {"tools": [mcp_entry(job.directory, servers)]}),
        "R.multi_turn.max_tool_response_length": None,
        "R.multi_turn.max_parallel_calls": None,
    }
    report = job.examine(changes)
    assert "mcpServers.down" in only_error(report).message
    (listing,) = [result.message for result in report.at("ok") if result.check == "mcp"]
    assert listing.startswith(f"up at {http_server.entry['url']} connected and listed its tools in ")
    assert "typed(points: [" in listing
    assert "limit?: integer | null" in listing
    assert [fix.rpartition(".")[2] for warning in report.at("warning") for fix in warning.fix] == [
        "max_tool_response_length=4096",
        "max_parallel_calls=4",
    ]
    assert "a-secret-value-1" not in repr(report)


@pytest.mark.parametrize(("source", "message"), [(None, "No such file"), ("def broken(:", "SyntaxError")])
def test_a_parser_plugin_that_does_not_load(job, source, message):
    plugin = job.write("plugin.py", source) if source else job.directory / "plugin.py"
    assert message in only_error(job.examine(with_plugin(plugin))).message


def with_plugin(plugin):
    return {
        f"{VLLM}.tool_parser_plugin": plugin,
        f"{VLLM}.tool_call_parser": "mine",
        f"{VLLM}.enable_auto_tool_choice": True,
    }


def test_a_parser_plugin_that_registers_nothing(job, monkeypatch):
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "rollscope.integrations.verl.preflight")
    report = job.examine(with_plugin(job.write("empty.py", "pass")))
    if find_spec("vllm"):
        assert "does not register the tool parser mine" in only_error(report).message
    else:
        assert errors(report) == []
        assert any("takes vLLM to tell" in result.message for result in report.at("unchecked"))


def test_an_unwritable_run_directory(job):
    error = only_error(job.examine({"+rollscope.dir": "/dev/null/runs"}))
    assert error.message.startswith("Cannot write to /dev/null/runs/")
    assert error.fix == ("++rollscope.dir=PATH",)


@pytest.mark.slow
def test_five_mistakes_show_in_one_run_of_the_command_and_their_fixes_work(job):
    mistakes = {
        "A.ppo_micro_batch_size_per_gpu": None,
        "trainer.total_epoch": 1,
        "data.train_batch_size": 11,
        "R.agent.default_agent_loop": None,
        "critic.ppo_micro_batch_size_per_gpu": 1,
    } | PPO
    doctor = rollscope("doctor", *job.overrides(mistakes), "--json", cwd=ROOT / "tests")
    assert doctor.returncode == 1, doctor.stderr
    found = [result for result in json.loads(doctor.stdout)["results"] if result["level"] == "error"]
    assert sorted(result["check"] for result in found) == ["batches", "batches", "critic", "loops", "overrides"]

    fixed = [*job.overrides(mistakes | {"trainer.total_epoch": None}), *(fix for r in found for fix in r["fix"])]
    assert errors(examine(fixed)) == []
    validate(fixed)


@pytest.mark.long
def test_warnings_alone_exit_0(job):
    doctor = rollscope(
        "doctor", *job.overrides({"R.multi_turn.max_parallel_calls": None, f"+{MANAGER_KEY}": None}), cwd=ROOT / "tests"
    )
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert "  | Task 0.<|im_end|>" in doctor.stdout
    assert "0 errors, 2 warnings" in doctor.stdout
    assert doctor.stderr == ""


@since_verl(0, 9, 1)
def test_the_demos_config_shows_no_mistake(weighted_model, tmp_path):
    from rollscope.demo.runner import free_port, is_listening
    from support.runs import eventually

    demo = DemoJob(tmp_path, "demo", weighted_model, 1, free_port())
    demo.write_inputs()
    with subprocess.Popen([sys.executable, "-m", "rollscope.demo.lake_server", str(demo.lake_port), "0"]) as lake:
        try:
            eventually(lambda: is_listening(demo.lake_port))
            report = examine(demo.command()[3:])
        finally:
            lake.kill()
    assert errors(report) == []
    assert "Tools: move" in report.prompt


@pytest.mark.parametrize("recipe", ["grpo", "ppo"])
def test_the_frozen_lake_recipes_pass(recipe, weighted_model, http_server, tmp_path, monkeypatch):
    """With a local tokenizer for Qwen's, and the tests' gym for Eval Protocol's."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("LAKE_PORT", str(http_server.port))
    subprocess.run([sys.executable, "examples/frozen_lake/make_dataset.py", tmp_path], check=True)
    local = [f"data.{split}_files={tmp_path}/{split}.parquet" for split in ("train", "val")]
    report = examine(
        [*local, f"actor_rollout_ref.model.path={weighted_model}"], Source(recipe, config_dir="examples/frozen_lake")
    )
    assert errors(report) == []
    assert [result.check for result in report.at("unchecked")] == ["engine"] * (not find_spec("vllm"))
    assert '{"world": 1}' in report.prompt


@pytest.mark.long
class TestBeyondTheUsualMistakes:
    def test_a_micro_batch_that_does_not_divide_a_ranks_share(self, job):
        from verl.workers.engine.utils import prepare_micro_batches

        assert only_error(job.examine({"A.ppo_micro_batch_size_per_gpu": 3})).fix == (
            job.expand("A.ppo_micro_batch_size_per_gpu=1"),
        )
        share = TensorDict({"input_ids": torch.zeros(4, 2)}, batch_size=[4])
        tensordict_utils.assign_non_tensor(share, use_dynamic_bsz=False, micro_batch_size_per_gpu=3)
        with pytest.raises(AssertionError):
            prepare_micro_batches(share)

    def test_workers_among_whom_the_legacy_trainer_cannot_split_a_batch(self, job):
        assert only_error(job.examine(LEGACY | {"R.agent.num_workers": 3})).fix == (
            job.expand("R.agent.num_workers=1"),
        )
        with pytest.raises(AssertionError, match="equal chunk"):
            make_batch(["go"] * 16).chunk(3)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"A.loss_agg_mode": "mean"}, "verl's own validation fails with ValueError: Invalid loss_agg_mode"),
            ({"R.name": None}, "rollout.name is not set"),
            ({"R.name": "vlm"}, "no rollout engine vlm"),
            ({"R.tensor_model_parallel_size": 8}, "A model server takes 8 GPUs"),
            ({"data.train_batch_size": "many"}, "must be a whole number"),
            ({"data.val_files": "nowhere.parquet"}, "does not exist"),
            ({"actor_rollout_ref.model.path": "/no/model"}, "is no directory"),
            ({"R.multi_turn.format": "hermez"}, "hermez"),
            ({"R.multi_turn.tool_config_path": "nowhere.yaml"}, "Cannot read nowhere.yaml"),
            ({"R.agent.agent_loop_config_path": "nowhere.yaml"}, "Cannot read nowhere.yaml"),
            ({f"+{MANAGER_KEY}": "rollscope.Manager"}, "cannot be imported"),
            ({"+rollscope.dri": "x"}, "Did you mean +rollscope.dir?"),
            ({"model_engine": "fsdp3"}, "Could not find 'model_engine/fsdp3'"),
            ({"data.max_prompt_length": 8, "data.val_files": "${data.train_files}"}, "are longer than"),
        ],
    )
    def test_other_mistakes(self, job, changes, message):
        found = errors(job.examine(changes))
        assert found
        assert all(message in error[0] for error in found), found

    def test_mcp_entries_without_rollscope(self, job, http_server):
        tools = job.write("mcp.yaml", {"tools": [mcp_entry(job.directory, http_server.entry)]})
        report = job.examine({"R.multi_turn.tool_config_path": tools, f"+{MANAGER_KEY}": None})
        assert f"add +{MANAGER_KEY}=" in only_error(report).message

    def test_dynamic_batching_needs_no_micro_batches(self, job):
        changes = {"A.use_dynamic_bsz": True, "A.ppo_micro_batch_size_per_gpu": None}
        assert errors(job.examine(changes | {"R.log_prob_micro_batch_size_per_gpu": None})) == []

    def test_a_template_for_another_parser(self, job):
        template = "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        changes = with_template(job, template + QWEN_CODER_CALL + "{% endfor %}{% endfor %}")
        assert only_error(job.examine(changes)).fix == (job.expand("R.multi_turn.format=qwen3_coder"),)

    def test_json_lines_with_a_bom_blank_lines_and_another_prompt_column(self, job):
        row = json.dumps({"messages": [{"role": "user", "content": "Hi."}], "agent_name": "single_turn_agent"} | SCORED)
        changes = {
            f"data.{split}_files": job.write("rows.jsonl", "\ufeff" + f"{row}\r\n\r\n" * 8)
            for split in ("train", "val")
        }
        assert {error.fix for error in job.examine(changes).at("error")} == {("data.prompt_key=messages",)}
        assert "The column wins" in only_error(job.examine(changes | {"data.prompt_key": "messages"})).message

    def test_rows_that_lack_an_agent_name_which_others_have(self, job):
        rows = [{"prompt": [{"role": "user", "content": "Hi."}], "agent_name": "tool_agent"} | SCORED] * 8
        path = job.write("rows.json", json.dumps([*rows, {"prompt": rows[0]["prompt"]} | SCORED]))
        assert "1 rows have 'None' as their agent_name" in only_error(job.examine({"data.train_files": path})).message

    def test_a_tool_that_would_start_ray_is_not_checked(self, job, monkeypatch):
        from support import verl_parts

        monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was about to start."))
        monkeypatch.setattr(verl_parts.Big, "__init__", lambda *_, **__: ray.put(1))
        tools = job.write("ray.yaml", {"tools": [native_tool("echo"), native_tool("sandbox", "Big")]})
        report = job.examine({"R.multi_turn.tool_config_path": tools})
        assert errors(report) == []
        assert any(result.message.endswith("tools[1] needs Ray to load.") for result in report.at("unchecked"))

    def test_a_loop_whose_class_does_not_load(self, job):
        loops = job.write("loops.yaml", [loop_entry("mine", "Missing"), loop_entry("fine", "RetryingLoop")])
        changes = {"R.agent.agent_loop_config_path": loops, "R.agent.default_agent_loop": "fine"}
        assert "the _target_ of mine does not load" in only_error(job.examine(changes)).message


def test_what_cannot_be_resolved_or_looked_up_is_an_error(job):
    changes = {
        "+trainer.total_epoch": "${oc.env:NO_SUCH_VARIABLE}",
        "trainer.project_name": "${no.such.key}",
        "data.val_files": "['${oc.env:NO_SUCH_VARIABLE}']",
        "algorithm.adv_estimator": "gpro",
        "reward.custom_reward_function.path": "no_such_file.py",
    }
    found = [error for error in job.examine(changes).at("error") if error.check != "data"]
    assert sorted(error.message.split("=")[0].split()[0] for error in found) == sorted(k.lstrip("+") for k in changes)
    assert ("algorithm.adv_estimator=grpo",) in [error.fix for error in found]
