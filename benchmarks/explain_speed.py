"""The CPU time and peak memory of `rollscope explain`: its first call, and a call after one more step.

PYTHONPATH=tests python benchmarks/explain_speed.py [TURNS ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rollscope.queries import connect
from support.planted_runs import PlantedRun

GROUPS, GROUP_SIZE, TURNS_OF_A_ROLLOUT = 32, 8, 5.7
REPLY_WORDS = 80


def measure(run: Path) -> str:
    command = [sys.executable, "-m", "rollscope.cli", "explain", str(run), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert "reward_shortcut" in output
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024:,.0f} MB"


def megabytes(folder: Path) -> str:
    return f"{sum(path.stat().st_size for path in folder.rglob('*')) / 1e6:,.0f} MB"


def main() -> None:
    print("| Turns | Generated tokens | First call | After one more step | Cache | Run |\n|---|---|---|---|---|---|")
    for wanted in map(int, sys.argv[1:] or ["100000"]):
        steps = round(wanted / (GROUPS * GROUP_SIZE * TURNS_OF_A_ROLLOUT))
        size = {"steps": steps, "groups": GROUPS, "size": GROUP_SIZE, "reply_words": REPLY_WORDS, "extra_calls": 3}
        planted = PlantedRun(
            "leak", 0, **size, text="tokenizer", has_advantages=True, has_metrics=True, vocabulary=20_000
        )
        with tempfile.TemporaryDirectory() as folder:
            run = planted.write(Path(folder, "run"))
            first = measure(run)
            again = measure(planted.write(run, [steps + 1]))
            with connect(run) as connection:
                ((turns, tokens),) = connection.execute("SELECT count(*), sum(output_tokens) FROM turns").fetchall()
            sizes = f"{megabytes(run / 'cache')} | {megabytes(run / 'sealed')}"
            print(f"| {turns:,} | {tokens:,} | {first} | {again} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
