"""What text costs to read: python benchmarks/text_speed.py [--runs DIR]

It counts a regular expression by step over 100,000 turns, beside the `tokenizers` library decoding the same tokens, and
reads one rollout's messages in runs of 10,000 and a million turns. Then it replays two rollouts of extreme sizes.
Each figure comes from a process of its own. The runs are scale_data.py's, and `--runs` keeps them for the next time.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scale_data import Corpus, generate
from tokenizers import Tokenizer

from rollscope.cli import main as rollscope
from rollscope.queries import Store, load_replay
from rollscope.tracer import Recorder

COUNT = r"SELECT step, count(*) FILTER (regexp_matches({1}, 'raise \w+Error')) FROM {0} GROUP BY step"
TOKENS = {"turns.output_text": "output_ids", "messages.text": "list_concat(new_prompt_ids, output_ids)"}
ONE_ROLLOUT = "SELECT role, text FROM messages WHERE trajectory_id = ?"
WINDOW_TOKENS = 60_000


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def count(directory, view):
    database = Store(directory).connection
    return cpu_seconds(lambda: database.sql(COUNT.format(*view.split("."))).fetchall())


def decode(directory, view):
    """Only the library's own calls are timed."""
    tokenizer = Tokenizer.from_file(str(next(Path(directory).glob("*/*/tokenizers/*.json"))))
    batches = (
        Store(directory)
        .connection.sql(f"SELECT {TOKENS[view]} FROM turns WHERE output_ids NOT NULL")
        .to_arrow_reader(1024)
    )
    lists = (batch.column(0).to_pylist() for batch in batches)
    return sum(cpu_seconds(lambda ids=ids: tokenizer.decode_batch(ids, skip_special_tokens=False)) for ids in lists)


def one_rollout(directory, way):
    store = Store(directory)
    (run,) = store.runs.values()

    def read(name):
        if way == "scoped":
            with store.scoped(trajectory_id=name) as cursor:
                assert cursor.execute(ONE_ROLLOUT, [name]).fetchall()
        else:
            assert (
                load_replay(store, name).messages
                if way == "replay"
                else store.connection.execute(ONE_ROLLOUT, [name]).fetchall()
            )

    return statistics.median(
        cpu_seconds(lambda name=name: read(name)) for name in random.Random(0).sample(sorted(run.index.step_of), 11)
    )


def replay(directory, way):
    def load():
        store = Store(directory)
        assert load_replay(store, name).messages

    name = next(iter(next(iter(Store(directory).runs.values())).index.step_of))
    return cpu_seconds(
        load if way == "load_replay" else lambda: rollscope([*way.split(), directory, name], standalone_mode=False)
    )


def record_extreme(directory, corpus, *, result_characters=0, window=None):
    rng, history = random.Random(0), []
    head = corpus.before_prompt + corpus.passage(rng, 50)[0] + corpus.before_reply

    def exchange(reply, shown):
        return reply + corpus.before_result + shown + corpus.before_reply

    while window and sum(map(len, history)) < window:
        history.append(exchange(corpus.passage(rng, 80)[0] + corpus.end, corpus.passage(rng, 200)[0]))
    with (
        Recorder(directory / "extreme/run", tokenizer=corpus.tokenizer) as recorder,
        recorder.trajectory("agent", step=1) as rollout,
    ):
        for number in range(200):
            with rollout.turn(head + [token for each in history for token in each]) as turn:
                turn.generated(reply := corpus.passage(rng, 80)[0] + corpus.end)
            ids, shown = corpus.passage(rng, 200)
            with rollout.tool_call("read", {"page": number}) as call:
                call.returned(shown + corpus.text[number : number + result_characters])
                call.will_show(shown)
            history = [*history[bool(window) :], exchange(reply, ids)]
            assert recorder.flush(timeout=600)


def measure(function, *arguments):
    """CPU seconds, and the process's peak memory in MB."""
    command = [sys.executable, __file__, "--measure", function.__name__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def report(runs, sizes):
    for turns in sizes:
        if not (runs / str(turns)).exists():
            generate(runs / str(turns), turns)
    print("| Count by step | Turns | CPU s | `tokenizers` alone | Ratio | Peak MB |\n|---|---|---|---|---|---|")
    for view in TOKENS:
        for turns in sizes[:2]:
            (seconds, peak), (alone, _) = (measure(each, runs / str(turns), view) for each in (count, decode))
            print(
                f"| `{view}` | {turns:,} | {seconds:.1f} | {alone:.1f} | {seconds / alone:.2f} | {peak} |", flush=True
            )

    print("\n| One rollout's messages | Turns | CPU ms |\n|---|---|---|")
    for way, title in {"replay": "`load_replay`", "scoped": "SQL, scoped", "whole": "SQL over the whole run"}.items():
        for turns in sizes:
            print(f"| {title} | {turns:,} | {measure(one_rollout, runs / str(turns), way)[0] * 1000:.0f} |", flush=True)

    print("\n| 200 turns | Reader | CPU s | Peak MB |\n|---|---|---|---|")
    for title, shape in {
        "Results of 5 MB": {"result_characters": 5_000_000},
        "A sliding window": {"window": WINDOW_TOKENS},
    }.items():
        if not (directory := runs / next(iter(shape))).exists():
            record_extreme(directory, Corpus(), **shape)
        for way in ("load_replay", "show", "show --json"):
            print("| {} | `{}` | {:.1f} | {} |".format(title, way, *measure(replay, directory, way)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--runs", type=Path, metavar="DIR")
    parser.add_argument("--turns", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--measure", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        seconds = globals()[options.measure[0]](*options.measure[1:])
        print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            report(options.runs or Path(scratch), options.turns)
