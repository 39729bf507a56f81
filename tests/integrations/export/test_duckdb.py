import duckdb
import numpy as np
import pytest

from rollscope.queries import connect
from rollscope.tracer import Recorder
from support.exported import invoke, received_spans, record_search, recorded_spans
from support.runs import tuples


def contents(database):
    views = [name for (name,) in database.sql("SHOW TABLES").fetchall() if name != "writers"]
    return {view: sorted(map(repr, database.table(view).fetchall())) for view in views}


def test_the_file_opens_like_the_run_and_without_it(run, rollouts, tmp_path, receiver):
    expected, spans, file = contents(connect(run)), recorded_spans(run), tmp_path / "bundle.duckdb"
    assert "Wrote 5 rollouts" in invoke("export", "duckdb", run, "--output", file).output
    run.rename(tmp_path / "gone")

    with duckdb.connect(file, read_only=True, config={"enable_external_access": False}) as plain:
        assert contents(plain) == expected
    with duckdb.connect() as other:
        other.execute(f"ATTACH '{file}' AS report (READ_ONLY)")
        assert other.sql("SELECT count(*) FROM report.findings").fetchall() == [(len(expected["findings"]),)]
    assert contents(connect(file)) == expected
    assert "Under the sea." in invoke("show", file, rollouts["good"]).output
    for _ in range(2):
        invoke("export", "otlp", file, *receiver.arguments)
    assert received_spans(receiver) == spans


def test_a_selection_holds_nothing_of_other_rollouts(run, tmp_path):
    with Recorder(run) as recorder:
        for number in range(2):
            image = np.full(100_000, number, np.uint8)
            chosen = record_search(recorder, step=1, group_id="g", rollout_n=number, image=image)
            recorder.update(step=1, group_id="g", rollout_n=number, response_mask=[1], advantages=[float(number)])
    file = tmp_path / "one.duckdb"
    invoke("export", "duckdb", run, "--output", file, "--trajectory", chosen.id)
    with duckdb.connect(file, read_only=True) as plain:
        assert plain.sql("SELECT DISTINCT trajectory_id FROM spans").fetchall() == [(chosen.id,)]
        assert plain.sql("SELECT rollout_n, advantage FROM stored.updates").fetchall() == [(1, 1)]
        assert plain.sql("SELECT data FROM blobs").fetchall() == [(image.tobytes(),)]


def test_a_hung_call_is_still_stuck_in_the_file(run, recorder, tmp_path):
    trajectory = recorder.trajectory("agent", step=3)
    trajectory.turn([1, 2, 3])
    trajectory.tool_call("search", "hangs")
    recorder.flush()
    file = tmp_path / "hang.duckdb"
    invoke("export", "duckdb", run.parent.parent, "--output", file)
    assert tuples(file, "SELECT run, status, new_prompt_ids FROM turns") == [
        ("project/experiment", "running", [1, 2, 3])
    ]
    stuck = invoke("stuck", file, "--after", "0", "--json")
    assert stuck.exit_code == 1
    assert '"hangs"' in stuck.output


@pytest.mark.parametrize(
    ("name", "options", "fix"),
    [
        ("taken.duckdb", [], "--force"),
        ("none.duckdb", ["--step", "99"], "matches the filters"),
        ("no/folder.duckdb", [], "Cannot write"),
        ("audit.duckdb", [], "Choose another"),
    ],
)
def test_a_failed_export_leaves_nothing(run, rollouts, tmp_path, name, options, fix):
    (folder := tmp_path / "out").mkdir()
    (folder / "taken.duckdb").write_text("mine")
    result = invoke("export", "duckdb", run, "--output", folder / name, *options)
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert fix in result.output
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"taken.duckdb": "mine"}


def test_other_files_are_refused_by_name(tmp_path):
    duckdb.connect(tmp_path / "theirs.duckdb").close()
    (tmp_path / "cut.duckdb").write_bytes((tmp_path / "theirs.duckdb").read_bytes()[:100])
    (tmp_path / "notes.txt").write_text("hello")
    for file in tmp_path.glob("*.*"):
        result = invoke("sql", file, "SELECT 1")
        assert result.exit_code == 2
        assert file.name in result.output
        assert "export duckdb" in result.output


def test_a_path_in_the_file_cannot_leave_its_folder(run, rollouts, tmp_path):
    file, outside = tmp_path / "edited.duckdb", tmp_path / "outside.json"
    invoke("export", "duckdb", run, "--output", file)
    with duckdb.connect(file) as edited:
        edited.execute("INSERT INTO stored.files VALUES ('project/experiment', ?, 'x')", [str(outside)])
    assert tuples(file, "SELECT count(*) FROM trajectories") == [(5,)]
    assert not outside.exists()
