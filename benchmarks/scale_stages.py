"""What one turn costs in each stage after the worker, once start-up is paid: python benchmarks/scale_stages.py

One writer records the rollouts of scale_data.py, a step at a time: once as usual, and once with sealing put off.
"""

import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from scale_data import GROUP_SIZE, GROUPS_PER_STEP, TURNS, Corpus, Writer, batches, train

from rollscope.queries import Store
from rollscope.tracer import Recorder
from rollscope.tracer.format.layout import RunDirectory
from rollscope.tracer.writer.segments import seal_up_to

STEPS, WARM_UP = 10, 2
TURNS_PER_STEP = GROUPS_PER_STEP * GROUP_SIZE * TURNS


def record(recorder, corpus):
    """Yields after each step."""
    writer, rng = Writer(recorder, corpus, seed=0), random.Random(0)
    for step in range(1, STEPS + 1):
        train(recorder, writer.record(next(batches(step, STEPS, rng)), time.time()), np.random.default_rng(step))
        yield step


def cpu_seconds(action):
    started = time.process_time()
    action()
    return time.process_time() - started


def show(label, total, unit, steps=STEPS):
    print(f"{label:<52}{total / (steps * TURNS_PER_STEP) * (1e6 if unit == 'us' else 1):>8,.0f} {unit}")


def main(scratch):
    corpus = Corpus()
    with Recorder(scratch / "sealing", stuck_after=1e9) as recorder:
        status = json.loads(RunDirectory(recorder.directory).writer_status(recorder.writer).read_bytes())
        writer = psutil.Process(status["scribe_pid"])
        writing = [sum(writer.cpu_times()[:2]) for _ in record(recorder, corpus)]
    show("The writer process, with sealing", writing[-1] - writing[WARM_UP - 1], "us", STEPS - WARM_UP)

    with Recorder(scratch / "shipping", stuck_after=1e9, seals=False) as recorder:
        store = Store(recorder.directory)
        reading = [cpu_seconds(store.refresh) for _ in record(recorder, corpus)]
    show("A reader that follows the journal", sum(reading[WARM_UP:]), "us", STEPS - WARM_UP)
    run = RunDirectory(recorder.directory)
    show("Journal", sum(path.stat().st_size for path in run.path.glob("journal/*")), "B")
    show("Sealing alone", cpu_seconds(lambda: seal_up_to(run, run.journal_segments()[-1], ends_journal=True)), "us")
    show("Sealed", sum(path.stat().st_size for path in run.path.glob("sealed/*/*")), "B")
    show("Sealed, the trainer's part", sum(path.stat().st_size for path in run.path.glob("sealed/*/updates.*")), "B")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
