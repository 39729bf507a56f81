"""What recording costs, beside its peers, on the same rollouts: PYTHONPATH=tests python benchmarks/recorder_cost.py

The first run installs MLflow and Phoenix into environments of their own. docs/performance.md has the method.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import astuple
from pathlib import Path

from recording.environments import NO_TELEMETRY, python_of
from recording.workload import Shape, build_model

SHAPES = {
    "usual": Shape(32, 8, 500),
    "long": Shape(8, 50, 420),
    "screenshot": Shape(12, 8, 500, "screenshot"),
    "routing": Shape(12, 8, 500, "routing"),
    "text": Shape(12, 8, 500),  # to compare the two above with
}
PEERS_RUN = ("usual", "long")
REPEATS = 5
# Pairs of rounds in a repeat. The slow systems need fewer to stand out from the noise.
PAIRS = {"stock": 2, "floor": 4, "rollscope": 8, "mlflow": 2, "phoenix": 2}
LABELS = {
    "stock": "Stock verl against itself",
    "floor": "The floor",
    "rollscope": "rollscope",
    "mlflow": "verl + MLflow",
    "phoenix": "OpenTelemetry + Phoenix",
}
# Most jobs have one, and rollscope then searches every turn's ids for it.
CREDENTIAL = {"BENCHMARK_API_KEY": "k-0123456789abcdef"}


def measure(system, shape, model, scratch):
    directory, here = Path(tempfile.mkdtemp(dir=scratch)), Path(__file__).resolve().parent
    python = python_of("mlflow") if system == "mlflow" else sys.executable
    env = os.environ | NO_TELEMETRY | CREDENTIAL | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    env["PYTHONPATH"] = os.pathsep.join([str(here), str(here.parent / "tests")])
    arguments = [system, *astuple(shape), 2 * REPEATS * PAIRS[system], model, directory]
    command = [python, "-m", "recording.measure", *map(str, arguments)]
    finished = subprocess.run(command, env=env, cwd=directory, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr[-4000:])
    return json.loads((directory / "figures.json").read_text())


def repeats(figures, key):
    """The median of each repeat, in microseconds. In a pair of rounds, each side goes first once.

    The machine's speed drifts, and stock verl's time in the same round measures that. Each round is scaled by it.
    """
    usual = statistics.median(figures["stock"])
    rounds = [seconds * usual / stock for seconds, stock in zip(figures[key], figures["stock"], strict=True)]
    pairs = [(first + second) / 2 for first, second in zip(rounds[::2], rounds[1::2], strict=True)]
    return [1e6 * statistics.median(pairs[first::REPEATS]) for first in range(REPEATS)]


def middle(figures, key):
    return statistics.median(repeats(figures, key))


def with_range(figures, key):
    return f"{middle(figures, key):,.0f} ({min(repeats(figures, key)):,.0f} to {max(repeats(figures, key)):,.0f})"


def spread(figures, key):
    return f"{(max(repeats(figures, key)) - min(repeats(figures, key))) / middle(figures, key):.0%}"


def print_row(system, figures):
    cells = [
        LABELS[system],
        f"{middle(figures, 'stock'):,.0f}",
        with_range(figures, "caller"),
        with_range(figures, "all"),
        "" if system == "stock" else f"{spread(figures, 'caller')}, {spread(figures, 'all')}",
        f"{figures['bytes'] / 1e3:,.1f}" if figures["bytes"] else "",
        " + ".join(f"{size / 1e6:,.0f}" for size in (figures["memory"], figures["helper_memory"]) if size),
        f"{figures['lost']:,} of {figures['sent']:,}" if figures["sent"] else "",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def print_ratios(results):
    for shape in SHAPES:
        ours, theirs, text = (
            results.get(key) for key in ((shape, "rollscope"), (shape, "mlflow"), ("text", "rollscope"))
        )
        if ours and theirs:
            caller, in_all = (middle(theirs, key) / middle(ours, key) for key in ("caller", "all"))
            disk = theirs["bytes"] / ours["bytes"]
            print(f"{shape}: MLflow takes {caller:.0f}x the caller's CPU, {in_all:.0f}x in all, {disk:.0f}x the disk.")
        if ours and text and SHAPES[shape].extra != "none":
            print(f"{shape}: {middle(ours, 'caller') / middle(text, 'caller'):.2f}x a text turn's cost to the caller.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        build_model(model := Path(scratch, "model"))
        for name in arguments.shapes:
            print(f"\n{name}: {SHAPES[name]}, in microseconds a turn\n")
            print("| System | Stock verl | Caller | In all | Spread | KB a rollout | Peak MB | Spans lost |")
            print("|---" * 8 + "|")
            for system in arguments.systems:
                if system == "rollscope" or name in PEERS_RUN:
                    results[name, system] = measure(system, SHAPES[name], model, scratch)
                    print_row(system, results[name, system])
    print()
    print_ratios(results)


if __name__ == "__main__":
    main()
