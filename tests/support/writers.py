"""Reaches a recorder's writer process, to stall or kill it."""

import json
from contextlib import contextmanager

import psutil


def writer_process(run, writer):
    return psutil.Process(json.loads((run / "writers" / f"{writer}.json").read_text())["scribe_pid"])


@contextmanager
def stalled(recorder):
    """As on a disk that does not answer."""
    process = writer_process(recorder.directory, recorder.writer)
    process.suspend()
    try:
        yield
    finally:
        process.resume()
