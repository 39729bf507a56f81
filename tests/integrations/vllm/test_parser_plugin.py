"""vLLM's real server code around a stand-in engine. tests/versions/run.py builds environments that have vLLM."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollscope.demo.private_ray import ray_environment
from rollscope.integrations.errors import ConfigError
from rollscope.integrations.verl import versions
from rollscope.integrations.vllm import parser_plugin
from rollscope.integrations.vllm.parser_plugin import ENGINE_KWARGS
from support import vllm_stand_in
from support.any_verl import LOCAL_RAY
from support.runs import one, python

needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed.")
TESTS = Path(__file__).parents[2]


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "json.py").write_text(vllm_stand_in.PLUGIN)  # a name that must not hide the real module
    return tmp_path / "json.py"


@needs_vllm
async def test_verl_alone_never_loads_the_plugin(model, plugin):
    from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer
    from vllm.entrypoints.openai.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = f"--model {model} --enable-auto-tool-choice --tool-call-parser mine --tool-parser-plugin {plugin}"
    args = make_arg_parser(FlexibleArgumentParser()).parse_args([*flags.split(), "--max-model-len", "256"])
    server = object.__new__(vLLMHttpServer)
    server._dp_master_port, server.model_config = 0, SimpleNamespace(tokenizer=[], processor=None)
    with pytest.raises(TypeError, match="'mine' which has not been registered"):
        await server.run_server(args)


@needs_vllm
@pytest.mark.slow
def test_the_override_reaches_the_server_actor_and_vllms_fields_reach_the_turn(model, plugin, tmp_path):
    overrides = [
        f"+{ENGINE_KWARGS}.tool_parser_plugin={plugin}",
        f"+{ENGINE_KWARGS}.tool_call_parser=mine",
        f"+{ENGINE_KWARGS}.enable_auto_tool_choice=True",
        f"actor_rollout_ref.model.path={model}",
        "algorithm.adv_estimator=grpo",
        "actor_rollout_ref.actor.use_dynamic_bsz=True",
        "trainer.n_gpus_per_node=1",
        *(
            f"++actor_rollout_ref.rollout.{setting}"
            for setting in (
                "name=vllm",
                "tensor_model_parallel_size=1",
                "max_model_len=1024",
                "enable_sleep_mode=False",
            )
        ),
        *(f"++ray_kwargs.ray_init.{key}={value}" for key, value in (LOCAL_RAY | {"num_gpus": 1}).items()),
    ]
    modules = ["support.vllm_stand_in", *["rollscope.integrations.verl.preflight"] * (not versions.has_entry_point())]
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        env = ray_environment(Path(scratch)) | {
            "PYTHONPATH": str(TESTS),
            "VERL_USE_EXTERNAL_MODULES": ",".join(modules),
        }
        command = [sys.executable, "-m", "support.vllm_job", *overrides]
        job = subprocess.run(command, env=env, cwd=scratch, capture_output=True, text=True, timeout=900)
        assert job.returncode == 0, job.stdout[-3000:] + job.stderr[-6000:]
        (call,) = json.loads(Path(scratch, "message.json").read_text())["tool_calls"]
    assert call["function"] == {"name": "echo", "arguments": '{"text": "hi"}'}

    turn = one(tmp_path / "default-runs", "FROM turns")["metadata"]
    assert turn["stop_reason"] == "completed"
    assert "global_steps" in turn["extra_fields"]
    if versions.VERSION >= (0, 9, 1):  # Earlier ones do not pass it on.
        assert turn["extra_fields"]["num_cached_tokens"] == vllm_stand_in.CACHED_TOKENS


@needs_vllm
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\nimport not_there", r"plugin.py, line 2 failed to load: ModuleNotFoundError: No module named 'not_th"),
        (vllm_stand_in.PLUGIN.replace('"mine"', '"other"'), r"It registers other. Pass .*tool_call_parser=other"),
    ],
    ids=["raises", "another name"],
)
def test_a_plugin_that_fails_raises_its_cause(tmp_path, source, message):
    (tmp_path / "plugin.py").write_text(source)
    with pytest.raises(ConfigError, match=message):
        parser_plugin.load_plugin(str(tmp_path / "plugin.py"), "wanted")


async def test_with_no_plugin_the_server_class_is_verls_own():
    async def launch(replica):
        return replica.server_class

    replica = SimpleNamespace(config={"engine_kwargs": {"vllm": {"tool_call_parser": "hermes"}}}, server_class=object())
    verls_own = replica.server_class
    assert await parser_plugin._launch_servers(launch, replica) is verls_own


def test_warnings_get_past_a_root_logger_that_vllm_has_quietened():
    source = """
        import logging
        from rollscope.integrations.vllm.logs import keep_warnings_visible, logger
        logging.basicConfig(format="%(message)s", level=logging.ERROR)
        logging.root.handlers[0].setLevel(logging.ERROR)
        keep_warnings_visible()
        logger.warning("a warning")
        logger.error("an error")
    """
    assert python(source, stderr=subprocess.PIPE).communicate()[1] == "a warning\nan error\n"
