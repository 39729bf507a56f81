"""Programs written against a release keep working, and the runs that it recorded keep opening."""

import gzip
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from released.snapshots import public_names, rows_by_view
from rollscope.queries import Store, load_replay
from rollscope.tracer import Recorder
from support.runs import record_rollout, rollscope, tuples

HERE = Path(__file__).parent
RELEASED_ROWS = json.loads(gzip.decompress((HERE / "format_1/views.json.gz").read_bytes()))
# Findings are queries, which a later release may improve. The clock's error is taken from a file's time.
RECORDED_VIEWS = RELEASED_ROWS.keys() - {"findings"}
NOT_RECORDED = {"clock_error_seconds"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(HERE / "format_1/runs", tmp_path / "runs")


@pytest.fixture
def exported(tmp_path):
    (tmp_path / "lake.duckdb").write_bytes(gzip.decompress((HERE / "format_1/lake.duckdb.gz").read_bytes()))
    return tmp_path / "lake.duckdb"


def missing_rows(directory):
    """The released rows that are not there now. Text that is now decoded from ids was NULL then."""
    now, missing = rows_by_view(directory, RECORDED_VIEWS), {}
    for view in RECORDED_VIEWS:
        decoded = {"output_text"} if view == "turns" else set()
        columns = sorted({name for row in RELEASED_ROWS[view] for name in row} - NOT_RECORDED - decoded)
        before, after = (
            Counter(json.dumps([row[name] for name in columns]) for row in rows[view]) for rows in (RELEASED_ROWS, now)
        )
        if before - after:
            missing[view] = list(before - after)
    return missing


@pytest.mark.parametrize("source", ["folder", "exported"])
def test_format_1_opens_whole(source, request):
    directory = request.getfixturevalue(source)
    assert missing_rows(directory) == {}
    assert tuples(directory, "SELECT count(*), sum(pruned::INT) FROM trajectories") == [(13, 2)]
    ((compressed,),) = tuples(directory, "SELECT trajectory_id FROM compressions")
    replay = load_replay(Store(directory), compressed)
    assert (replay.advantage, replay.said_in(replay.turns[-1])) == (1, "Done.")


def test_a_new_job_continues_format_1(folder, tmp_path):
    with Recorder(folder / "lake/grpo") as recorder:
        record_rollout(recorder, step=5, group_id="third-5", rollout_n=0)
        recorder.update(step=5, group_id="third-5", rollout_n=0, response_mask=[1, 1, 0, 1], advantages=3.0)
    assert rollscope("export", "duckdb", folder, "--output", tmp_path / "again.duckdb").returncode == 0
    for directory in (folder, tmp_path / "again.duckdb"):
        assert missing_rows(directory) == {}
        assert tuples(directory, "SELECT advantage FROM trajectories WHERE step = 5") == [(3,)]
    assert rollscope("prune", folder, "--keep-steps", "1", "--yes").returncode == 0
    assert tuples(folder, "SELECT bool_and(pruned) FROM trajectories WHERE group_id = 'first-2'") == [(True,)]


def test_every_released_name_is_still_there(folder):
    released = set((HERE / "names_350d837.txt").read_text().splitlines())
    assert sorted(released - public_names(folder)) == []
