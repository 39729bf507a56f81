"""`rollscope-tracing`, the distribution for training nodes."""

import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.runs import record_rollout

ROOT = Path(__file__).parents[1]
TRACING = ROOT / "packages" / "tracing"
FULL, SMALL = (tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT, TRACING))


def test_it_asks_for_no_dashboard_and_no_verl_and_caps_nothing():
    assert set(SMALL["dependencies"]) <= {*FULL["dependencies"], *FULL["optional-dependencies"]["verl"]}
    needed = [Requirement(text) for text in SMALL["dependencies"]]
    assert {bound.operator for requirement in needed for bound in requirement.specifier} == {">="}
    names = {requirement.name for requirement in needed}
    assert {Requirement(text).name for text in FULL["dependencies"]} - names == {"plotly", "starlette", "streamlit"}
    assert not names & {"fastmcp", "mcp", "transformers", "verl"}
    assert (SMALL["scripts"], SMALL["entry-points"]) == (FULL["scripts"], FULL["entry-points"])


def test_no_extra_replaces_a_newer_verl():
    extras = [Requirement(text) for extra in FULL["optional-dependencies"].values() for text in extra]
    assert all(r.specifier.contains("0.10.0.dev0", prereleases=True) for r in extras if r.name == "verl")


@pytest.mark.slow
def test_its_wheel_opens_a_run_without_the_dashboards_packages(recorder, run, tmp_path):
    record_rollout(recorder)
    recorder.close()
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, TRACING]
    subprocess.run(build, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    # -S leaves out the editable install, which would supply whatever the wheel lacks.
    packages = [path for path in sys.path if path.endswith("site-packages")]
    start = f"""import sys
sys.path[:0] = {[str(tmp_path / "site"), *packages]}
sys.modules |= dict.fromkeys(["fastmcp", "mcp", "plotly", "starlette", "streamlit"])
from rollscope.cli import main
main()"""

    def rollscope(*arguments):
        return subprocess.run([sys.executable, "-IS", "-c", start, *arguments], capture_output=True, text=True)

    assert "stuck" in rollscope("--help").stdout
    assert rollscope("sql", run, "SELECT count(*) AS n FROM trajectories", "--format", "csv").stdout.split() == [
        "n",
        "1",
    ]
    assert rollscope("findings", run).stderr == ""
    dashboard = rollscope("ui", run)
    assert (dashboard.returncode, "is not part of rollscope-tracing" in dashboard.stderr) == (2, True)
