"""What is lost under a load of large values, and what reading large rollouts takes.

PYTHONPATH=tests python benchmarks/large_values.py
"""

import argparse
import asyncio
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from recording.systems import Rollscope, cpu_seconds
from recording.workload import Read, Script, Server, Shape, build_model, config_for, source_code
from verl.tools.schemas import ToolResponse

from rollscope.integrations.verl import TracedAgentLoopWorker
from rollscope.tracer import Recorder
from support.episodes import TOKENIZER, Episode
from support.runs import tuples
from support.scripted import load_tokenizer
from support.writers import writer_process

ROLLOUTS, INTERVAL, RESULT_CHARACTERS = 64, 2.0, 5_000_000
LOAD_REPLAY = (
    "import sys; from rollscope.queries import Store, load_replay; load_replay(Store(sys.argv[1]), sys.argv[2])"
)


def long_result(number):
    """No two are equal."""
    start = number * 997 % 100_000
    return f"{number}\n{(source_code() * 3)[start : start + RESULT_CHARACTERS]}"


class Heavy(Read):
    """Answers after 1 to 3 s, with a screenshot or a text that shares no piece with any other."""

    calls = 0

    async def execute(self, instance_id, parameters, **_):
        await asyncio.sleep(INTERVAL * random.uniform(0.5, 1.5))
        script, Heavy.calls = Script.current.get(), Heavy.calls + 1
        if not script.screenshots:
            return ToolResponse(text=long_result(Heavy.calls)), 0.0, {}
        image = next(script.screenshots).copy()
        image.paste((Heavy.calls % 256, Heavy.calls // 256, 0), (0, 0, 1, image.height))
        return ToolResponse(text=next(script.results), image=[image]), 0.0, {}


async def load(extra, turns, model, directory):
    shape = Shape(ROLLOUTS, turns, 500, extra)
    worker = TracedAgentLoopWorker(config_for(shape, model, directory, Heavy), Server())
    recorder, script = worker.recorder, Script(shape, model, 0)
    Script.current.set(script)
    writer, started = writer_process(recorder.directory, recorder.writer), time.monotonic()
    await worker.generate_sequences(script.batch(1))
    seconds = time.monotonic() - started
    assert recorder.flush(600)
    writing = cpu_seconds(writer)
    recorder.close(600)

    ((spans,),) = tuples(recorder.directory, "SELECT count(*) FROM spans WHERE status = 'ok'")
    expected, values = ROLLOUTS * (Rollscope.spans_per_rollout + turns * Rollscope.spans_per_turn), ROLLOUTS * turns
    losses = dict(tuples(recorder.directory, "SELECT reason, count FROM losses"))
    dropped = sum(count for reason, count in losses.items() if reason.startswith("large values"))
    size = sum(path.stat().st_size for path in recorder.directory.rglob("*") if path.is_file())
    cells = [
        "screenshot" if script.screenshots else "5 MB result",
        f"{values / seconds:.0f}",
        f"{expected - spans} of {expected:,}",
        f"{dropped} of {values}",
        str(sum(losses.values()) - dropped),
        f"{1e3 * writing / (values - dropped):.0f}",
        f"{size / (values - dropped) / 1e6:.2f}",
    ]
    print(f"| {' | '.join(cells)} |", file=sys.stderr, flush=True)


def record_sliding_window(run, model, turns=200, window=60_000):
    tokenizer = load_tokenizer(model)
    corpus, step = tokenizer.encode(source_code()[:1_000_000]), 300
    with Recorder(run, tokenizer=tokenizer) as recorder, recorder.trajectory("agent", step=1) as trajectory:
        for number in range(turns):
            end = 50 + window + number * step
            with trajectory.turn(corpus[:50] + corpus[end - window : end]) as turn:
                turn.generated(corpus[end : end + step // 2])
    return trajectory.id


def record_long_results(run, first=0, calls=200):
    with Recorder(run) as recorder, recorder.trajectory("agent", step=1) as trajectory:
        for number in range(calls):
            with trajectory.turn(range(2 * number + 1)) as turn:
                turn.generated([2 * number + 1])
            with trajectory.tool_call("read", {"page": number}) as call:
                call.returned(long_result(first + number))
                call.will_show(f"Page {number}, cut short")
            assert number % 50 < 49 or recorder.flush(600)
    return trajectory.id


def record_tiny_runs(folder, runs=200):
    with Recorder(folder / "0", tokenizer=TOKENIZER) as recorder:
        for number in range(4):
            Episode(recorder, step=1, group_id="g", rollout_n=number).call("search", {}, "Lima").say("Lima.").end(
                number
            )
    for number in range(1, runs):
        shutil.copytree(folder / "0", folder / str(number))


def time_reader(label, *arguments):
    """Through a small process, because a child's peak memory starts from its parent's."""
    report = "u = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0); assert not u[1]"
    source = f"import os, subprocess, sys; {report}; print(u[2].ru_utime + u[2].ru_stime, u[2].ru_maxrss)"
    output = subprocess.check_output([sys.executable, "-c", source, sys.executable, *map(os.fspath, arguments)])
    seconds, kilobytes = map(float, output.split())
    print(f"| {label} | {seconds:.1f} | {kilobytes / 1e3:,.0f} |", file=sys.stderr, flush=True)


def read(model, scratch):
    cli, sliding, long = ("-m", "rollscope.cli"), scratch / "sliding", scratch / "long"
    print("\n| Reader | CPU seconds | Peak MB |\n|---|---|---|", file=sys.stderr)
    rollout = record_sliding_window(sliding, model)
    time_reader("Sliding window: show", *cli, "show", sliding, rollout)
    query = f"SELECT len(prompt_ids) FROM prompts WHERE trajectory_id = '{rollout}' AND turn = 199"
    time_reader("Sliding window: one row of prompts", *cli, "sql", sliding, query)
    record_tiny_runs(scratch / "tiny")
    time_reader("200 tiny runs: findings", *cli, "findings", scratch / "tiny")
    rollout = record_long_results(long)
    time_reader("Long results: load_replay", "-c", LOAD_REPLAY, long, rollout)
    time_reader("Long results: show", *cli, "show", long, rollout)
    time_reader("Long results: findings", *cli, "findings", long)
    for first in (200, 400):
        record_long_results(long, first)
    time_reader("Three of them: export duckdb", *cli, "export", "duckdb", long, "--output", scratch / "long.duckdb")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["load", "read"], default=["load", "read"])
    parser.add_argument("--turns", type=int, default=8, help="of each rollout under load")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        build_model(model := Path(scratch, "model"))
        if "load" in arguments.parts:
            header = (
                "Each call | Calls a second | Spans lost | Values dropped | Other losses | Writer's ms | MB on disk"
            )
            print(f"| {header} |\n{'|---' * 7}|", file=sys.stderr)  # verl prints to stdout.
            for extra in ("screenshot", "none"):
                asyncio.run(load(extra, arguments.turns, model, Path(scratch, extra)))
        if "read" in arguments.parts:
            read(model, Path(scratch))


if __name__ == "__main__":
    main()
