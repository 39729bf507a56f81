"""Findings are kept on disk by step, and small runs are checked together."""

import pytest

from rollscope.queries import Store
from rollscope.queries.checks import summary
from rollscope.queries.store import step_files
from rollscope.tracer import Recorder
from support.episodes import TOKENIZER, Episode


def record(recorder, step, error):
    for number in range(2):
        with (
            recorder.trajectory("agent", step=step, group_id=f"g{step}", rollout_n=number) as trajectory,
            trajectory.tool_call("search", {}) as call,
        ):
            call.fail(error)
    assert recorder.flush()


@pytest.fixture
def audited(monkeypatch):
    """The steps that the checks are run on."""
    steps, audit = [], summary._audit
    monkeypatch.setattr(step_files, "FEWEST_ROLLOUTS", 0)
    monkeypatch.setattr(summary, "_audit", lambda *arguments: steps.extend(arguments[2]) or audit(*arguments))
    return steps


def summarised(directory):
    store = Store(directory)
    return summary.summarise(store, *store.runs)


def test_another_process_checks_only_steps_that_are_new_changed_or_damaged_on_disk(recorder, run, audited):
    for step in (1, 2, 3):
        record(recorder, step, "refused")
    first = summarised(run)
    assert summarised(run) == first
    assert sorted(audited) == [1, 2, 3]

    audited.clear()
    record(recorder, 2, "refused")
    record(recorder, 4, "refused")
    kept = run / "cache/findings/3"
    kept.write_bytes(kept.read_bytes()[:-1])
    (failed,) = summarised(run.parent)
    assert sorted(audited) == [2, 3, 4]
    assert failed.by_step == {1: 2, 2: 4, 3: 2, 4: 2}
    assert {
        group.example.run for group in summary.findings_by_step(Store(run.parent.parent), "project/experiment").rows
    } == {"project/experiment"}


def test_a_run_that_cannot_keep_them_is_read_again(recorder, run, audited):
    record(recorder, 1, "refused")
    (run / "cache").write_text("")
    assert summarised(run) == summarised(run) != []
    assert audited == [1, 1]


def test_small_runs_checked_together_get_their_own_findings(tmp_path):
    for name in ("a", "b"):
        with Recorder(tmp_path / name) as recorder:
            record(recorder, 1, f"{name} refused")
            record(recorder, 2 + (name == "b"), f"{name} refused")
            recorder.losses.add(f"lost in {name}")
    store = Store(tmp_path)
    together = summary.summarise_runs(store)
    assert together == {run: summary.summarise(store, run) for run in store.runs}
    assert {group.kind for group in together[max(store.runs)]} == {"failed_call", "recorder_loss"}
    assert [group.by_step for groups in summary.summarise_runs(store, [3]).values() for group in groups] == [{3: 2}]


def test_small_runs_are_read_from_their_files_once_and_keep_their_own_text(tmp_path, monkeypatch):
    for name, reply in (("a", "Fine."), ("b", "again and " * 200)):
        with Recorder(tmp_path / name, tokenizer=TOKENIZER) as recorder:
            Episode(recorder, step=1).say(reply).end()
    store, audit = Store(tmp_path), summary._audit
    alone = {run: summary.summarise(Store(tmp_path), run) for run in store.runs}

    def audit_without_sequences(*arguments):
        for file in tmp_path.glob("*/sealed/*/sequences.parquet"):
            file.unlink()
        return audit(*arguments)

    monkeypatch.setattr(summary, "_audit", audit_without_sequences)
    assert summary.summarise_runs(store) == alone
    assert [[group.kind for group in groups] for groups in alone.values()] == [[], ["degenerate_repetition"]]
