"""Damage is named, and stays with its own file or run."""

import shutil

import pytest
from click.testing import CliRunner

from rollscope.cli import main
from rollscope.queries import RunError, Store
from rollscope.queries.reports import overview
from rollscope.tracer import Recorder
from support.runs import record_rollout, tuples


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    for name in ("sound", "hurt"):
        with Recorder(folder / "project" / name, segment_bytes=1) as recorder:
            for step in (1, 2):
                record_rollout(recorder, step=step)
                recorder.flush()
    return folder


@pytest.fixture
def folder(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "runs")


@pytest.fixture(params=["cut off", "zeros inside"])
def damaged(request, folder):
    """The turns of step 1 of one run."""
    path = min(folder.glob("project/hurt/sealed/*/turns.parquet"))
    data = path.read_bytes()
    path.write_bytes(data[:200] if request.param == "cut off" else data[:4] + bytes(len(data) - 12) + data[-8:])
    return path


def test_findings_names_the_file_and_gives_no_all_clear(folder, damaged):
    for arguments in ([], ["--step", 1], ["--severity", "error"]):
        result = invoke("findings", folder / "project/hurt", *arguments)
        assert (result.exit_code, "no findings" in result.output) == (1, False)
        assert f"{damaged.parent.name}/turns.parquet" in result.output


def test_a_query_goes_on_without_the_file_and_says_so(folder, damaged):
    result = invoke("sql", folder, "SELECT DISTINCT run, step FROM turns ORDER BY ALL", "--format", "csv")
    assert result.stdout.split() == ["run,step", "project/hurt,2", "project/sound,1", "project/sound,2"]
    assert f"{damaged.parent.name}/turns.parquet" in result.stderr


def test_an_export_takes_the_rest_and_counts_the_loss(folder, damaged, tmp_path):
    result = invoke("export", "duckdb", folder, "--output", tmp_path / "all.duckdb")
    assert result.exit_code == 0
    assert f"{damaged.parent.name}/turns.parquet" in result.output
    assert tuples(tmp_path / "all.duckdb", "SELECT count(*) FROM turns") == [(6,)]
    assert tuples(tmp_path / "all.duckdb", "SELECT run, count FROM losses") == [("project/hurt", 2)]


def test_prune_leaves_the_damaged_step_whole(folder, damaged):
    result = invoke("prune", folder / "project/hurt", "--keep-steps", 0, "--yes")
    assert str(damaged) in result.output
    assert tuples(folder / "project/hurt", "SELECT step FROM trajectories WHERE pruned") == [(2,)]


@pytest.mark.parametrize("content", ["", '{"rollscope_format": 99}'])
def test_a_run_that_cannot_be_opened_does_not_hide_the_others(folder, content):
    manifest = folder / "project/hurt/run.json"
    manifest.write_text(content)
    store = Store(folder)
    assert (list(store.runs), list(store.unreadable)) == (["project/sound"], ["project/hurt"])
    assert len(overview.step_curves(store, "project/sound")) == 2
    for command in ("stuck", "findings"):
        assert str(manifest) in invoke(command, folder).output
    with pytest.raises(RunError, match=r"run\.json"):
        Store(manifest.parent)


def test_a_store_can_wait_for_a_first_run_and_forgets_a_deleted_one(recorded, tmp_path):
    store = Store(tmp_path / "later", may_be_empty=True)
    assert (store.runs, store.connection.sql("FROM trajectories").fetchall()) == ({}, [])
    shutil.copytree(recorded, tmp_path / "later")
    store.refresh()
    assert len(store.runs) == 2
    shutil.rmtree(tmp_path / "later/project/hurt")
    store.refresh()
    assert store.connection.sql("SELECT DISTINCT run FROM turns").fetchall() == [("project/sound",)]
    assert store.connection.sql("FROM losses").fetchall() == []
