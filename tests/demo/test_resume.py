"""A real verl job is killed after a checkpoint, and resumed from it."""

import json
import os
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
from playwright.sync_api import expect

from rollscope.demo.job import Job
from rollscope.demo.processes import Processes
from rollscope.demo.runner import free_port
from rollscope.queries import Store
from rollscope.queries.reports import overview
from rollscope.queries.reports.jobs import jobs_of
from support.browser import chart, dashboard, points
from support.runs import eventually, tuples
from support.training import TRAINING_PATIENCE, train

pytestmark = [pytest.mark.slow, pytest.mark.long]
RUN = "demo/resumed"


def train_until_killed(job, overrides, is_due):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, Processes(job.files) as processes:
        processes.start("lake", [sys.executable, "-m", "rollscope.demo.lake_server", str(job.lake_port), "0"])
        verl = processes.start("verl", [*job.command(), *overrides], job.environment(Path(scratch)))
        eventually(lambda: verl.poll() is not None or is_due(), TRAINING_PATIENCE)
        assert verl.poll() is None, processes.log("verl").read_text()[-5000:]
        os.killpg(verl.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def resumed(demo_model, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("runs"), "resumed", demo_model, 100, free_port())
    job.write_inputs()
    checkpoints = job.files / "checkpoints"
    saving = ["trainer.save_freq=1", f"trainer.default_local_dir={checkpoints}", "data.train_batch_size=2"]
    saving += ["actor_rollout_ref.actor.ppo_mini_batch_size=2", "actor_rollout_ref.rollout.n=4"]
    train_until_killed(job, saving, (job.files / "verl_train_dump/3.jsonl").exists)
    resuming = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoints / 'global_step_1'}"]
    train(replace(job, steps=2), [*saving, *resuming, "trainer.val_before_train=True"])
    return job


def test_the_views_show_two_jobs_and_the_curve_each_step_once(resumed):
    first, second = tuples(resumed.run, "SELECT job, first_step, last_step FROM jobs ORDER BY job")
    assert (first[:2], second) == ((1, 1), (2, 2, 2))
    standing = "SELECT step, job, count(*) FROM trajectories WHERE NOT superseded AND NOT validate GROUP BY ALL"
    assert sorted(tuples(resumed.run, standing)) == [(1, 1, 8), (2, 2, 8)]
    assert tuples(resumed.run, "SELECT count(advantage) FROM trajectories WHERE superseded AND step = 2") == [(8,)]

    store = Store(resumed.run)
    curve = {point.step: point.reward for point in overview.step_curves(store, RUN) if not point.validate}
    assert curve == pytest.approx({step: dumped_reward(resumed, step) for step in (1, 2)})
    assert "trainer.resume_mode" in {change.key for change in jobs_of(store, RUN)[1].config_changes}


def test_the_dashboard_shows_the_restart_and_each_step_once(resumed, page):
    with dashboard(resumed.run) as url:
        page.goto(url)
        expect(chart(page, "Mean reward").locator(".annotation")).to_have_text("job 2")
        steps, rewards = points(page, "Mean reward")[0]
        assert (steps, rewards) == ([1, 2], pytest.approx([dumped_reward(resumed, step) for step in steps]))
        page.get_by_role("link", name="open this attempt").click()
        expect(page.get_by_text("This is job 1 alone")).to_be_visible()


def dumped_reward(job, step):
    """The resumed job has written over the first one's dump."""
    rows = map(json.loads, (job.files / f"verl_train_dump/{step}.jsonl").read_text().splitlines())
    return fmean(
        {row["uid"].rpartition("_")[0]: row["score"] for row in rows if not row["uid"].startswith("pad")}.values()
    )
