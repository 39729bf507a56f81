"""Real verl training on the CPU, checked against verl's own dumps."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import venv
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from rollscope.demo.job import Job
from rollscope.demo.runner import MODEL_FOLDER, free_port, is_listening
from support.browser import dashboard, needs_browser, open_page
from support.exported import invoke
from support.runs import eventually, has_ended, rows, tuples
from support.training import PPO, TRAINING_PATIENCE, assert_updates_are_the_trainers, train

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
MARKER = "ROLLSCOPE_TEST_MARKER"


@contextmanager
def demo(directory, *arguments):
    command = [sys.executable, "-m", "rollscope.cli", "demo", "--dir", directory, *map(str, arguments)]
    # The demo must ignore a cluster that the user has, so it is given the address of one that does not exist.
    env = os.environ | {MARKER: str(directory), "RAY_ADDRESS": f"127.0.0.1:{free_port()}"}
    with (directory / "demo.out").open("w") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()
        print((directory / "demo.out").read_text())


def processes_of(directory):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARKER) == str(directory):
                found.append(process)
    return found


def read_dumps(run):
    """verl's rows, by whether they are validation."""
    folders = {False: "verl_train_dump", True: "verl_validation_dump"}
    return {
        validate: [
            json.loads(line) for path in (run / "demo" / folder).iterdir() for line in path.read_text().splitlines()
        ]
        for validate, folder in folders.items()
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The demo's run, and what a browser saw while it trained."""
    needs_browser()
    directory, port, seen = tmp_path_factory.mktemp("demo"), free_port(), {}
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    with demo(directory, "--steps", 2, "--port", port) as process, open_page() as page:
        eventually(lambda: is_listening(port))
        page.goto(url)
        expect(page.get_by_text("rollouts finished")).to_be_visible(timeout=TRAINING_PATIENCE * 1000)
        print(f"The first rollout was on screen after {time.monotonic() - started:.0f} s.")
        card = page.locator(".stuck").filter(has_text="on purpose")
        expect(card).to_be_visible(timeout=TRAINING_PATIENCE * 1000)
        seen["stuck"] = card.inner_text()
        descendants = psutil.Process(process.pid).children(recursive=True)
        seen["processes"] = descendants
        seen["addresses"] = set()
        for child in descendants:
            with suppress(psutil.Error):
                seen["addresses"] |= {
                    end.ip for link in child.net_connections() for end in (link.laddr, link.raddr) if end
                }

        compression = eventually(lambda: rows(directory, "FROM compressions"))[0]
        page.goto(f"{url}/replay?trajectory={compression['trajectory_id']}&turn={compression['turn']}")
        expect(page.locator(".turn[data-current]")).to_be_visible()
        expect(
            page.get_by_text("Sequence 0").or_(page.get_by_text("Raw metadata of the rollout")).first
        ).to_be_visible()
        expect(page.locator(".diff .added", has_text="[Compressed]").first).to_be_visible()
        seen["replay"] = page.locator("body").inner_text()
        seen["was_training"] = "Training has finished" not in (directory / "demo.out").read_text()
        eventually(
            lambda: "Training has finished" in (directory / "demo.out").read_text() or process.poll(), TRAINING_PATIENCE
        )
        assert process.poll() is None
    (run,) = directory.glob("demo/*")
    return run, seen


def test_a_browser_sees_the_stalled_call_and_a_compression_during_training(trained):
    _, seen = trained
    assert re.search(r"(?s)move.*open for \d+.*\{\"direction\": ", seen["stuck"])
    assert "Context compressed before this turn" in seen["replay"]
    assert seen["was_training"]


def test_it_stays_on_loopback_and_leaves_no_process_and_no_journal(trained):
    run, seen = trained
    assert {address.removeprefix("::ffff:") for address in seen["addresses"]} == {"127.0.0.1"}
    assert all(map(has_ended, seen["processes"]))
    assert processes_of(run.parent.parent) == []
    assert list((run / "journal").iterdir()) == []
    assert "Failed to initialize tools" not in (run / "demo/verl.log").read_text()


def test_it_says_nothing_twice(trained):
    lines = (trained[0].parent.parent / "demo.out").read_text().splitlines()
    said = Counter(line.partition("] ")[2] for line in lines if line.startswith("["))
    assert any("starting its Ray actors" in words for words in said)
    assert max(said.values()) == 1


def test_the_views_agree_with_verls_dump(trained):
    run, _ = trained
    dumped = defaultdict(list)
    for validate, lines in read_dumps(run).items():
        for line in sorted(lines, key=lambda line: int(line["uid"].rpartition("_")[2])):
            group, number, _ = line["uid"].rsplit("_", 2)
            if not group.startswith("pad"):  # verl fills a batch up with rows that were never rolled out.
                dumped[line["step"], validate, group, int(number)].append(line)
    # The last sequence carries every reply over, and each one after the first follows an assistant header.
    expected = [
        (*key, round(lines[-1]["score"], 5), lines[-1]["output"].count("</tool_response>\nassistant\n") + 1, len(lines))
        for key, lines in dumped.items()
    ]
    recorded = tuples(
        run,
        """SELECT step, validate, group_id, rollout_n, round(reward, 5),
                  (SELECT count(*) FROM turns WHERE turns.trajectory_id = t.trajectory_id) AS turns,
                  (SELECT count(*) FROM sequences WHERE sequences.trajectory_id = t.trajectory_id) AS sequences
           FROM trajectories t""",
    )
    assert sorted(recorded) == sorted(expected)
    assert Counter(row[:2] for row in recorded) == {(1, False): 16, (2, False): 16, (2, True): 4}
    groups = tuples(
        run, "SELECT list(rollout_n ORDER BY rollout_n) FROM trajectories WHERE NOT validate GROUP BY group_id"
    )
    assert groups == [([0, 1, 2, 3],)] * 8
    assert tuples(run, "SELECT DISTINCT kind FROM compressions") == [("sliding_window",)]
    assert rows(run, "FROM losses") == []


def test_advantages_are_grpos_and_the_audit_finds_nothing(trained):
    run, _ = trained
    query = """SELECT advantage, (reward - avg(reward) OVER g) / (stddev_samp(reward) OVER g + 1e-6) FROM trajectories
               WHERE NOT validate WINDOW g AS (PARTITION BY group_id)"""
    recorded, expected = zip(*tuples(run, query), strict=True)
    assert any(expected)
    assert recorded == pytest.approx(expected, abs=0.02)  # In float32, equal rewards leave a remainder.
    assert rows(run, "FROM findings WHERE sequence IS NOT NULL OR token IS NOT NULL") == []


@pytest.mark.long
@pytest.mark.parametrize("overrides", [[], PPO], ids=["grpo", "ppo"])
def test_the_summarizer_trains(tmp_path, demo_model, overrides):
    job = Job(tmp_path, "summarizer", demo_model, 2, free_port())
    job.write_inputs()
    # This model writes no summaries, so some of what it does write stands in for one.
    loop = {"name": "mine", "_target_": "rollscope.integrations.verl.SummarizerAgentLoop"}
    loop |= {"summary_pattern": r'"left"|I fell in', "max_context_compressions": 2}
    (job.files / "loops.yaml").write_text(json.dumps([loop]))
    train(job, ["actor_rollout_ref.rollout.agent.default_agent_loop=mine", *overrides])

    assert_updates_are_the_trainers(job)
    counts = {count for (count,) in tuples(job.run, "SELECT count(*) FROM segments GROUP BY trajectory_id")}
    assert (min(counts), max(counts)) == (1, 3)
    assert tuples(job.run, "SELECT DISTINCT kind FROM compressions") == [("summary",)]
    assert tuples(job.run, "SELECT bool_or(advantages IS NOT NULL) FROM updates") == [(overrides == PPO,)]
    assert rows(job.run, "FROM findings WHERE sequence IS NOT NULL OR token IS NOT NULL") == []


@pytest.mark.long
def test_the_legacy_trainer_with_groups_split_between_workers_that_share_a_rate_limit(trained, tmp_path):
    job = Job(tmp_path, "legacy", trained[0].parent.parent / MODEL_FOLDER, 1, free_port())
    job.write_inputs()
    tools = job.files / "tools.yaml"
    tools.write_text(tools.read_text().replace('"timeout": 120', '"rate_limit": 4'))
    overrides = [
        "trainer.use_v1=False",
        "data.train_batch_size=3",
        "actor_rollout_ref.actor.ppo_mini_batch_size=3",
        "actor_rollout_ref.rollout.agent.num_workers=2",
        "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent",
    ]
    train(job, overrides)
    assert_updates_are_the_trainers(job)

    expected = [
        (validate, round(line["score"], 5), line["output"].count("</tool_response>\nassistant\n") + 1)
        for validate, lines in read_dumps(job.run).items()
        for line in lines
    ]
    query = """SELECT validate, round(reward, 5), count(*) FROM trajectories JOIN turns USING (trajectory_id)
               GROUP BY 1, 2, trajectory_id"""
    assert sorted(tuples(job.run, query)) == sorted(expected)
    query = """SELECT list(rollout_n ORDER BY rollout_n), count(DISTINCT writer) FROM trajectories
               WHERE NOT validate GROUP BY group_id"""
    assert sorted(tuples(job.run, query)) == [([0, 1, 2, 3], 1), ([0, 1, 2, 3], 1), ([0, 1, 2, 3], 2)]

    # With a bucket in each worker, this would take about half as long.
    ((calls, seconds),) = tuples(
        job.run,
        """SELECT count(*), max(epoch(started_at) + queue_seconds) - min(epoch(started_at) + queue_seconds)
           FROM tool_calls SEMI JOIN (FROM trajectories WHERE NOT validate) USING (trajectory_id) WHERE attempts > 0""",
    )
    assert seconds >= (calls - 1) / 4 * 0.85


def test_ctrl_c_while_verl_starts_leaves_no_process(trained, tmp_path):
    (tmp_path / MODEL_FOLDER).symlink_to(trained[0].parent.parent / MODEL_FOLDER)
    with demo(tmp_path, "--no-ui") as process:

        def with_actors():
            children = psutil.Process(process.pid).children(recursive=True)
            with suppress(psutil.Error):
                return any("TaskRunner" in child.name() for child in children) and children

        children = eventually(with_actors, TRAINING_PATIENCE)
        process.send_signal(signal.SIGINT)
        time.sleep(0.2)  # and `demo` sends a second one
    assert process.returncode == 130
    assert all(map(has_ended, children))
    assert processes_of(tmp_path) == []


def test_a_wheel_and_a_git_install_open_the_run_without_torch(trained, tmp_path):
    run, _ = trained
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True, capture_output=True)
    venv.create(tmp_path / "env", with_pip=True)
    pip, rollscope = tmp_path / "env/bin/pip", tmp_path / "env/bin/rollscope"
    outside = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    ((trajectory_id,),) = tuples(run, "SELECT min(trajectory_id) FROM trajectories")

    for source in (*tmp_path.glob("*.whl"), *[f"git+file://{ROOT}"] * (ROOT / ".git").exists()):
        subprocess.run([pip, "install", "--quiet", "--no-compile", source], check=True, **outside)
        assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
        query = [rollscope, "sql", run, "SELECT count(*) AS n FROM trajectories", "--format", "json"]
        assert json.loads(subprocess.run(query, capture_output=True, check=True, **outside).stdout) == [{"n": 36}]
        with dashboard(run, [rollscope], **outside) as url, open_page() as page:
            page.goto(f"{url}/replay?trajectory={trajectory_id}")
            expect(page.get_by_text("Walk to the goal").first).to_be_visible()
            page.goto(url)
            expect(page.locator(".js-plotly-plot").first).to_be_visible()
        subprocess.run([pip, "uninstall", "--quiet", "--yes", "rollscope"], check=True, **outside)


def test_its_dumps_import_with_the_recorded_calls(trained, tmp_path):
    run, _ = trained
    invoke("import", run / "demo/verl_train_dump", run / "demo/verl_validation_dump", "--into", tmp_path)
    calls = """SELECT step, validate, group_id, rollout_n, turn, position, tool, arguments, call.status,
                      result, delivered
               FROM tool_calls AS call JOIN trajectories USING (trajectory_id, step) ORDER BY ALL"""
    assert tuples(tmp_path, calls) == tuples(run, calls)
