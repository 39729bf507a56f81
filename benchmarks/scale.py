"""What reading a run costs as it grows: python benchmarks/scale.py DIR

DIR keeps the runs of 10,000, 100,000 and 1,000,000 turns that scale_data.py records, which takes 3 GB and, the first
time, a quarter of an hour. Each figure is a median. The sizes take turns, so that noise falls on all of them alike.
"""

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

from scale_data import generate

from rollscope.maintenance.pruning import size_of
from rollscope.queries import Store, load_replay, problems
from rollscope.tracer import Recorder

SIZES = {"10k": 10_000, "100k": 100_000, "1m": 1_000_000}
RUN = "scale/grpo"
HANGING_CALLS = 312


class Subject:
    """A copy of a run, in which a resumed job has a step of hanging calls."""

    def __init__(self, original, scratch, stack):
        self.original, self.run = original, scratch / RUN
        shutil.copytree(original / RUN, self.run, copy_function=os.link)
        index = Store(self.run).runs[RUN].index
        self.trajectories = random.Random(0).sample(sorted(index.step_of), 100)
        self.step = max(index.versions)
        self.recorder = stack.enter_context(Recorder(self.run, stuck_after=1e9))
        for number in range(HANGING_CALLS):
            trajectory = self.recorder.trajectory("agent", step=self.step, group_id=f"waiting {number // 8}")
            trajectory.tool_call("search")
        self.recorder.flush()
        self.store = Store(self.run)

    def open(self):
        Store(self.run)

    def index_bytes(self):
        tracemalloc.start()
        store = Store(self.run)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert store.runs
        return size

    def replay(self):
        assert load_replay(self.store, self.trajectories.pop()).turns

    def show(self):
        command("show", self.run, self.trajectories.pop())

    def problems(self):
        self.store.refresh()
        assert len(problems(self.store, after=0)[0].calls) == HANGING_CALLS

    def stuck(self):
        command("stuck", self.run, "--after", "0", status=1)

    def scan(self):
        command(
            "sql",
            self.run,
            "SELECT step, tool, quantile_cont(epoch(ended_at - started_at), 0.95) FROM tool_calls GROUP BY ALL",
        )

    def prune(self):
        self.recorder.close()
        command("prune", self.run, "--keep-steps", "0", "--yes")


def command(*arguments, status=0):
    result = subprocess.run([sys.executable, "-m", "rollscope.cli", *arguments], capture_output=True, text=True)
    assert result.returncode == status, result.stderr


def seconds(action, subject):
    """Wall time and CPU time."""

    def clocks():
        return time.perf_counter(), time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = clocks()
    action(subject)
    return [after - start for start, after in zip(before, clocks(), strict=True)]


def show(label, cells):
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def show_times(label, action, subjects, repeats):
    rounds = [[seconds(action, subject) for subject in subjects] for _ in range(repeats)]
    medians = [[statistics.median(clock) for clock in zip(*times, strict=True)] for times in zip(*rounds, strict=True)]
    ratios = [last / first for first, last in zip(medians[0], medians[-1], strict=True)]
    show(label, [*(f"{wall:.3g} s ({cpu:.3g})" for wall, cpu in medians), "{:.1f} ({:.1f})".format(*ratios)])


def show_bytes(label, sizes):
    show(label, [*(f"{size / 1e6:,.1f} MB" for size in sizes), f"{sizes[-1] / sizes[0]:.0f}"])


def show_writers(folder):
    samples = json.loads((folder / "writers.json").read_text())
    print(f"\nThe largest of the 8, after each of the {len(samples)} steps of {folder.name}")
    tenth = max(len(samples) // 10, 1)
    for key in ("worker_mb", "worker_files", "writer_mb", "writer_files"):
        first, last = (max(sample[key] for sample in part) for part in (samples[:tenth], samples[-tenth:]))
        print(f"{key}: at most {first} in the first tenth, and {last} in the last")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--prune", action="store_true", help="Also prune a copy of each run, which takes minutes.")
    options = parser.parse_args()
    folders = [options.directory / size for size in options.sizes]
    for folder in folders:
        if not (folder / "writers.json").exists():
            if folder.exists():
                parser.error(f"{folder} is unfinished. Delete it.")
            generate(folder, SIZES[folder.name])

    with tempfile.TemporaryDirectory(dir=options.directory, prefix=".") as scratch, ExitStack() as stack:
        subjects = [Subject(folder, Path(scratch, folder.name), stack) for folder in folders]
        show("Wall time (CPU time)", [*options.sizes, "Last to first"])
        show("---", ["---"] * (len(folders) + 1))
        show_times("Opening a store", Subject.open, subjects, 5)
        show_bytes("The index that it keeps in memory", [subject.index_bytes() for subject in subjects])
        show_times("One trajectory, in an open store", Subject.replay, subjects, 15)
        show_times("`rollscope show`", Subject.show, subjects, 5)
        show_times("Refresh and find stuck calls, in an open store", Subject.problems, subjects, 15)
        show_times("`rollscope stuck`", Subject.stuck, subjects, 5)
        show_times("`rollscope sql`, each tool's p95 in each step", Subject.scan, subjects, 3)
        counts = [sum(len(names) for _, _, names in os.walk(folder / RUN)) for folder in folders]
        show("Files", [*(f"{count:,}" for count in counts), f"{counts[-1] / counts[0]:.0f}"])
        show_bytes("Disk", [size_of(folder) for folder in folders])
        if options.prune:
            show_times("`rollscope prune`, every step", Subject.prune, subjects, 1)
            show_bytes("Disk after that", [size_of(subject.run) for subject in subjects])
    show_writers(folders[-1])


if __name__ == "__main__":
    main()
