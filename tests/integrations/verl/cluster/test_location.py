"""Which directory a job's processes record to."""

import errno
import os
import socket
from pathlib import Path

import pytest

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.verl import options, startup
from rollscope.tracer.format import filesystem
from support.scripted import make_config


@pytest.fixture
def config(model, tmp_path):
    return make_config(model, tmp_path, {options.MANAGER_KEY: options.MANAGER})


@pytest.mark.parametrize(("given", "kept_in"), [(None, "rollscope-runs"), ("a/b", "a/b"), ("{cwd}/c", "c")])
def test_a_directory_in_rays_cache_moves_to_the_home_directory(config, tmp_path, monkeypatch, capsys, given, kept_in):
    cwd = tmp_path / "ray/session_1/runtime_resources/working_dir_files/_ray_pkg_0a1b"
    cwd.mkdir(parents=True)
    monkeypatch.chdir(cwd)
    monkeypatch.setenv("HOME", str(tmp_path / "my home"))
    monkeypatch.delenv("ROLLSCOPE_DIR")
    config.rollscope.dir = given and given.format(cwd=cwd)
    startup.check(config)

    run, log = tmp_path / "my home" / kept_in / "project/experiment", capsys.readouterr().out
    assert (run / "run.json").exists()
    assert list(cwd.iterdir()) == []
    assert f"recording to {socket.gethostname()}:{run}\n" in log
    assert f"rollscope ui '{run}'" in log


def test_the_same_path_on_another_disk_is_not_the_run(config, run):
    startup.check(config)
    startup.check(config)
    assert (len(list(run.glob("witness-*"))), options.spool_of(config)) == (1, None)

    run.rename(run.with_name("on the launcher's node"))
    options.open_run(run)  # as an earlier job may have left it
    assert options.spool_of(config).name.startswith("rollscope-spool-")


def test_a_bucket_mount_is_refused_with_the_reason(config, tmp_path, monkeypatch):
    table = tmp_path / "mounts"
    table.write_text(f"/dev/a / ext4 rw 0 0\nmine {tmp_path}/my\\040bucket fuse.gcsfuse rw 0 0\n")
    monkeypatch.setattr(filesystem, "MOUNT_TABLE", table)
    config.rollscope.dir = str(tmp_path / "my bucket" / "runs")
    with pytest.raises(ConfigError, match=r"bucket mount \(gcsfuse\).*pass \+rollscope\.dir"):
        startup.check(config)

    config.rollscope.dir = str(tmp_path / "my bucket's neighbour")
    startup.check(config)


def test_a_filesystem_that_cannot_rename_a_directory_is_refused(config, run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(os, "rename", refuse)
    with pytest.raises(ConfigError, match="does not rename a directory"):
        startup.check(config)
    assert not (run / "run.json").exists()


def test_a_filesystem_that_hides_open_files_is_refused(tmp_path, monkeypatch):
    assert filesystem.unfit_reason(tmp_path) is None
    monkeypatch.setattr(Path, "read_bytes", lambda _: b"")
    assert "only once the file is closed" in filesystem.unfit_reason(tmp_path)
    assert list(tmp_path.iterdir()) == []
