"""compose.yaml, as far as it can be checked without a container engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from rollscope.demo.runner import free_port
from support.exported import invoke, received_spans, record_sample_run, recorded_spans
from support.receivers import Receiver
from support.runs import eventually

ROOT = Path(__file__).parent.parent
OURS = ("dashboard", "follower")


def services(**variables):
    text = re.sub(r"\$\{(\w+):-(.*?)\}", lambda m: variables.get(m[1], m[2]), (ROOT / "compose.yaml").read_text())
    return yaml.safe_load(text.replace("$$", "$"))["services"]


def test_every_service_is_pinned_checked_on_loopback_and_not_root():
    images = re.findall(r"(?m)^FROM (\S+)", (ROOT / "Dockerfile").read_text())
    for service in services().values():
        images += [service["image"]] if "image" in service else []
        assert service["healthcheck"]["test"]
        assert int(service["user"].partition(":")[0]) > 0
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        assert all(volume["read_only"] for volume in service.get("volumes", []))
    assert [bool(re.search(r":\d+\.\d+\.\d+", image)) for image in images] == [True, True]


@pytest.mark.parametrize("name", OURS)
def test_the_commands_take_these_options(name):
    assert invoke(*services()[name]["command"][1:], "--help").exit_code == 0


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not on PATH")
def test_compose_accepts_the_file():
    command = ["docker-compose", "--file", ROOT / "compose.yaml", "config", "--format", "json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    resolved = json.loads(result.stdout)["services"]
    assert [resolved[name]["command"] for name in OURS] == [services()[name]["command"] for name in OURS]


@pytest.mark.long  # The dashboard's command listens on every interface, as it must in a container.
def test_the_services_commands_and_health_checks_work_outside_a_container(run, tmp_path):
    record_sample_run(run)
    ours = [services(ROLLSCOPE_PORT=str(free_port()))[name] for name in OURS]
    with Receiver() as jaeger, ExitStack() as processes:
        for service in ours:
            # What the container's mounts and network would provide.
            variables = json.dumps(service.get("environment", {})).replace("/tmp", str(tmp_path))
            environment = os.environ | json.loads(variables.replace("http://jaeger:4318", jaeger.url))
            place = {
                "cwd": tmp_path / "runs",
                "env": environment | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"},
            }
            kind, *check = service["healthcheck"]["test"]

            def is_healthy(kind=kind, check=check, place=place):
                return subprocess.run(check, shell=kind == "CMD-SHELL", capture_output=True, **place).returncode == 0

            assert not is_healthy()
            processes.callback(processes.enter_context(subprocess.Popen(service["command"], **place)).terminate)
            eventually(is_healthy)
        eventually(lambda: received_spans(jaeger) == recorded_spans(run))
