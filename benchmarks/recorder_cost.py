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
from pathlib import Path

from recording.environments import NO_TELEMETRY, python_of

from rollscope.demo.model import build_tokenizer

# Rollouts, turns, and the tokens that a result adds
SHAPES = {"usual": (320, 8, 500), "long": (16, 50, 420)}
# The slow ones need fewer rounds to stand out from the noise.
ROUNDS = {"stock": 3, "floor": 3, "rollscope": 9, "mlflow": 2, "phoenix": 2}
LABELS = {
    "stock": "Stock verl, for scale",
    "floor": "The floor",
    "rollscope": "rollscope",
    "mlflow": "verl + MLflow",
    "phoenix": "OpenTelemetry + Phoenix",
}


def measure(system, shape, model, scratch):
    directory, here = Path(tempfile.mkdtemp(dir=scratch)), Path(__file__).resolve().parent
    python = python_of("mlflow") if system == "mlflow" else sys.executable
    env = os.environ | NO_TELEMETRY | {"PYTHONPATH": os.pathsep.join([str(here), str(here.parent / "tests")])}
    command = [python, "-m", "recording.measure", system, *map(str, (*shape, ROUNDS[system])), model, directory]
    finished = subprocess.run(command, env=env, cwd=directory, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr[-4000:])
    return json.loads((directory / "figures.json").read_text())


def spread(values, scale):
    middle, low, high = (scale * pick(values) for pick in (statistics.median, min, max))
    return f"{middle:,.0f} ({low:,.0f} to {high:,.0f})"


def print_table(results):
    print("| System | Caller, us a turn | In all, us a turn | KB a rollout | Peak MB | Worst stall, ms | Spans lost |")
    print("|---|---|---|---|---|---|---|")
    for system, figures in results.items():
        memory = " + ".join(f"{size / 1e6:,.0f}" for size in (figures["memory"], figures["helper_memory"]) if size)
        cells = [
            LABELS[system],
            spread(figures["caller"], 1e6),
            spread(figures["all"], 1e6),
            f"{figures['bytes'] / 1e3:,.1f}" if figures["bytes"] else "",
            memory,
            spread(figures["stall"], 1e3),
            f"{figures['lost']:,} of {figures['sent']:,}" if figures["sent"] else "",
        ]
        print(f"| {' | '.join(cells)} |")


def print_ratios(results):
    def ratio(first, second, key):
        values = [results[system][key] for system in (first, second)]
        return (
            f"{values[0] / values[1]:.1f}x"
            if key == "bytes"
            else f"{statistics.median(values[0]) / statistics.median(values[1]):.1f}x"
        )

    if {"rollscope", "mlflow"} <= results.keys():
        print("\n| Against verl + MLflow | Measured |\n|---|---|")
        for label, key in (("CPU on the caller", "caller"), ("CPU in all, sealing included", "all"), ("disk", "bytes")):
            print(f"| Less {label} | {ratio('mlflow', 'rollscope', key)} |")
        print(f"| Records lost | {results['rollscope']['lost']} |")
    if {"rollscope", "floor"} <= results.keys():
        print(f"\nThe caller's cost is {ratio('rollscope', 'floor', 'caller')} the floor's.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        build_tokenizer(model := Path(scratch, "model"))
        for rollouts, turns, result_tokens in map(SHAPES.get, arguments.shapes):
            print(
                f"\n{rollouts} rollouts of {turns} turns and {1000 + turns * (200 + result_tokens):,} tokens\n",
                flush=True,
            )
            results = {
                name: measure(name, (rollouts, turns, result_tokens), model, scratch) for name in arguments.systems
            }
            print_table(results)
            print_ratios(results)


if __name__ == "__main__":
    main()
