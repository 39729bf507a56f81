"""Mistakes stop `main_ppo` before it starts Ray."""

import subprocess
import sys

import pytest
import yaml

from rollscope.integrations.verl.options import MANAGER, MANAGER_KEY
from support.mcp_tools import TestServer, mcp_entry
from support.runs import python

# Should a check ever fail to stop the job, this ends it before Ray starts.
MAIN_PPO = """
    import runpy, ray
    ray.init = lambda **_: exit("Ray was about to start.")
    runpy.run_module("verl.trainer.main_ppo", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+rollscope.dri=x", "Did you mean +rollscope.dir?"),
        ("+rollscope.dir=/dev/null/runs", "pass +rollscope.dir=PATH"),
        ("actor_rollout_ref.rollout.multi_turn.tool_config_path=tools.yaml", "Start the server"),
    ],
)
def test_a_mistake_stops_the_job_before_any_gpu_work(tmp_path, override, message):
    (tmp_path / "tools.yaml").write_text(yaml.safe_dump({"tools": [mcp_entry(tmp_path, TestServer("http").entry)]}))
    job = python(MAIN_PPO, f"+{MANAGER_KEY}={MANAGER}", override, cwd=tmp_path, stderr=subprocess.PIPE)
    errors = job.communicate()[1]
    assert job.returncode == 1
    assert message in errors
    assert "Traceback" not in errors


@pytest.mark.slow
def test_without_the_override_verl_is_untouched():
    probe = """if True:
        import sys, verl.trainer.main_ppo as main
        assert not hasattr(main.validate_config, "__wrapped__")
        print(*sorted(name for name in sys.modules if name.startswith("rollscope.")))"""
    loaded = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout.split()
    assert loaded == [
        "rollscope.integrations",
        "rollscope.integrations.verl",
        "rollscope.integrations.verl.preflight",
        "rollscope.integrations.verl.variables",
    ]
