"""The real SDK, offline or against a mock on loopback."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import exported
from support.exported import record_search
from support.runs import rollscope
from support.wandb_files import offline_environment, offline_runs


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, value in offline_environment(tmp_path / "w").items():
        monkeypatch.setenv(name, value)
    return tmp_path / "w"


def test_metrics_tables_and_alerts_are_logged_once(run, rollouts, recorder, folder):
    with recorder.trajectory("agent", step=3) as trajectory, trajectory.tool_call("search", "<!channel> hangs"):
        recorder.flush()
        result = rollscope("export", "wandb", run, "--after", "0")
        assert result.returncode == 0, result.stderr
        assert "wandb sync" in result.stdout
        assert "Nothing is new" in rollscope("export", "wandb", run, "--after", "0").stdout

    (ours,) = offline_runs(folder).values()
    assert (ours.info.project, ours.info.display_name, ours.info.run_group) == (
        "project",
        "experiment-rollscope",
        "experiment",
    )
    assert {metric.glob_name: metric.step_metric for metric in ours.metrics}["rollscope/*"] == "rollscope/step"
    first, validation, second = ours.history
    assert [row["rollscope/step"] for row in ours.history] == [1, 1, 2]
    expected = {
        "rollouts": 2,
        "reward_mean": 0.5,
        "turns_mean": 2,
        "failed_call_share": 0.5,
        "findings/failed_call": 1,
        "end_reason/answered": 1,
        "tools/search/calls": 2,
    }
    assert {name: first[f"rollscope/{name}"] for name in expected} == expected
    assert validation["rollscope-val/reward_mean"] == 0.25
    assert (second["rollscope/compressions_mean"], second["rollscope/failed_rollout_share"]) == (0.5, 0.5)

    (flagged,) = ours.table(first, "rollscope/flagged")
    assert (flagged["trajectory_id"], flagged["advantage"]) == (rollouts["failed"], -1)
    assert "failed_call" in flagged["findings"]
    assert flagged["transcript"].startswith(exported.QUESTION + exported.CALL)
    assert {row["trajectory_id"] for row in ours.table(first, "rollscope/sampled")} == {
        rollouts["good"],
        rollouts["failed"],
    }

    stuck, lost = ours.alerts
    assert (stuck.title, stuck.level) == ("Stuck: search in step 3", "WARN")
    assert "&lt;!channel&gt; hangs" in stuck.text
    assert (lost.title, lost.text[:23]) == ("Calls never ended in step 2", "1 x execute_tool search")


@pytest.mark.long
def test_content_can_be_left_out_and_odd_rewards_do_no_harm(run, recorder, folder):
    for reward in (float("nan"), None, 1):
        record_search(recorder, step=1, reward=reward, fails=True)
    recorder.close()
    assert rollscope("export", "wandb", run, "--no-content").returncode == 0
    (ours,) = offline_runs(folder).values()
    assert ours.history[0]["rollscope/reward_mean"] == 1
    assert len(ours.table(ours.history[0], "rollscope/flagged")) == 3
    written = b"".join(file.read_bytes() for file in folder.rglob("*") if file.suffix in (".json", ".wandb"))
    assert exported.FAILURE.encode() not in written


@pytest.mark.long
def test_a_rejected_key_gives_one_line_and_the_next_try_logs_everything(run, rollouts, folder):
    class Refusal(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(401)
            self.end_headers()
            self.wfile.write(b'{"errors": [{"message": "user is not logged in"}]}')

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        account = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "a1" * 20}
        result = rollscope("export", "wandb", run, "--mode", "online", env=os.environ | account | {"HOME": str(folder)})
        server.shutdown()
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "Check WANDB_API_KEY" in line
    assert "a1a1" not in line
    assert "Logged 3 batches" in rollscope("export", "wandb", run).stdout
