import shutil
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest

from rollscope.queries import Store, connect, load_replay
from rollscope.queries.reports import overview
from rollscope.tracer import Recorder
from support.runs import record_rollout, rows, tuples

RUN = "project/experiment"
PROMISED_COLUMNS = {
    "trajectories": "run trajectory_id step validate group_id sample_index rollout_n agent status end_reason reward "
    "advantage started_at ended_at metadata",
    "turns": "trajectory_id turn prompt_tokens output_tokens output_ids logprobs started_at ended_at metadata",
    "tool_calls": "trajectory_id turn tool status arguments result delivered error metadata started_at ended_at",
    "compressions": "trajectory_id turn kind tokens_before tokens_after metadata",
    "findings": "kind severity step trajectory_id turn detail",
    "spans": "trace_id span_id parent_span_id name started_at ended_at attributes",
}


def count(connection, view="trajectories"):
    return connection.sql(f"SELECT count(*) FROM {view}").fetchall()[0][0]


@pytest.mark.parametrize(("view", "columns"), PROMISED_COLUMNS.items())
def test_a_run_without_records_has_every_view(recorder, run, view, columns):
    connection = connect(run)
    assert isinstance(connection, duckdb.DuckDBPyConnection)
    assert set(columns.split()) <= set(connection.sql(f"FROM {view}").columns)
    assert count(connection, view) == 0


def test_an_open_notebook_blocks_neither_the_writer_nor_another_reader(run):
    recorder = Recorder(run, segment_bytes=1)
    record_rollout(recorder)
    recorder.flush()
    notebook = connect(run)
    unfinished = notebook.cursor().execute("FROM spans")
    unfinished.fetchone()

    for _ in range(5):
        record_rollout(recorder)
        assert recorder.flush()
    recorder.close()
    assert list((run / "journal").iterdir()) == []
    assert (count(connect(run)), count(notebook)) == (6, 1)


def test_refreshing_beside_a_sealing_writer_never_doubles_or_drops(run):
    recorder = Recorder(run, segment_bytes=4000)
    store = Store(run)

    def read():
        seen = 0
        while not recorder.closed:
            store.refresh()
            with store.connection.cursor() as cursor:
                ((total, distinct),) = cursor.sql("SELECT count(*), count(DISTINCT span_id) FROM spans").fetchall()
            assert total == distinct >= seen
            seen = total

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(2)]
        for _ in range(100):
            record_rollout(recorder)
            recorder.flush()
        recorder.close()
        for reader in readers:
            reader.result()
    store.refresh()
    assert count(store.connection, "spans") == 500


def test_a_folder_of_runs_with_awkward_names(tmp_path):
    names = ["p/lr=1e-4", "p/it's [a]*", "p/it's a"]
    for name in names:
        with Recorder(tmp_path / "runs" / name) as recorder:
            record_rollout(recorder)
    (tmp_path / "runs/p/latest").symlink_to(tmp_path / "runs" / names[0])
    (tmp_path / "runs/other").mkdir()
    (tmp_path / "runs/other/run.json").write_text('{"tool": "someone else"}')
    assert tuples(tmp_path, "SELECT run FROM trajectories ORDER BY run") == [(name,) for name in sorted(names)]


def test_a_moved_run_opens(recorder, run, tmp_path):
    record_rollout(recorder)
    recorder.close()
    (run / "journal").rmdir()
    moved = shutil.move(run, tmp_path / "elsewhere")
    assert count(connect(moved), "turns") == 2


def test_a_damaged_file_costs_only_its_rows_and_is_reported(recorder, run):
    trajectory = record_rollout(recorder)
    recorder.close()
    (turns,) = run.glob("sealed/*/turns.parquet")
    turns.write_bytes(turns.read_bytes()[:100])

    assert load_replay(Store(run), trajectory.id).calls[0].result == "found"
    unchecked, lost = rows(run, "FROM findings ORDER BY kind")
    assert (unchecked["kind"], lost["kind"]) == ("not_audited", "recorder_loss")
    assert lost["detail"].startswith("2 x rows are missing because sealed/")


def test_findings(recorder, run):
    record_rollout(recorder)
    with recorder.trajectory("agent", step=2) as trajectory:
        trajectory.turn([1, 2, 3]).end()
        for status in ("error", "timeout", "malformed", "unknown_tool", "dropped"):
            with trajectory.tool_call("search") as call:
                call.fail("why", status)
        with trajectory.tool_call("search") as call:
            call.returned("long text")
            call.will_show("long")
        trajectory.turn([9]).end()
        with trajectory.tool_call("search") as call:
            call.returned("unseen")
    with recorder.trajectory("agent", step=2) as trajectory:
        trajectory.fail(ValueError("bad"))

    assert dict(tuples(run, "SELECT kind, count(*) FROM findings GROUP BY ALL")) == {
        "failed_call": 2,
        "malformed_call": 1,
        "unknown_tool": 1,
        "dropped_call": 1,
        "looping_call": 1,
        "cut_result": 1,
        "undelivered_result": 1,
        "undeclared_compression": 1,
        "failed_trajectory": 1,
    }
    assert tuples(run, "SELECT DISTINCT step FROM findings") == [(2,)]


@pytest.fixture
def store(recorder, run):
    for step, reward, validate in [(1, 0.0, False), (1, 1.0, False), (1, float("nan"), False), (1, 0.25, True)]:
        record_rollout(recorder, step=step, reward=reward, validate=validate)
    recorder.expect(3, step=2)
    with recorder.trajectory("agent", step=2) as failing, failing.tool_call("search") as call:
        call.fail("why")
        failing.compression("summary").end()
    recorder.trajectory("agent", step=2)
    recorder.flush()
    return Store(run)


def test_progress_and_curves(store):
    assert overview.step_progress(store, RUN) == [overview.StepProgress(2, False, 3, finished=1, running=1, failed=0)]
    points = {(point.step, point.validate): point for point in overview.step_curves(store, RUN)}
    assert {key: point.reward for key, point in points.items()} == {(1, False): 0.5, (1, True): 0.25, (2, False): None}
    assert (points[1, False].turns, points[1, False].output_tokens, points[2, False].failed_call_share) == (2, 3, 1)
