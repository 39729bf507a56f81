import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rollscope.demo.private_ray import ray_environment
from rollscope.maintenance.pruning import Pruner
from rollscope.queries import Store
from rollscope.tracer import Recorder
from support.runs import rows

EXAMPLE = Path(__file__).parents[2] / "examples/ray_data"


def record(recorder, step, rng):
    with recorder.trajectory("agent", step=step) as trajectory:
        context = [1, 2, 3]
        for length, vocabulary in [(0, 2), (3, 2), (60, 2), (60, rng.choice([2, 1000])), (rng.randrange(200), 1000)]:
            reply = [rng.randrange(vocabulary) for _ in range(length)]
            with trajectory.turn(context) as turn:
                turn.generated(reply, [-rng.random() for _ in reply] if step != 4 else None)
            context = context + reply
        trajectory.turn(context).end()
    recorder.flush()


@pytest.mark.long
def test_ray_data_agrees_with_duckdb(tmp_path):
    run, rng = tmp_path / "project/lr=1e-4", random.Random(0)
    for _ in range(2):
        with Recorder(run, segment_bytes=20_000) as recorder:
            for step in (None, 1, 2, 2, 3, 3, 4):
                record(recorder, step, rng)
    pruner = Pruner(Store(run), keep_steps=3)
    pruner.apply(*pruner.plan())
    assert len(list(run.glob("sealed/*/turns.parquet"))) > 2

    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Ray puts Unix sockets below it.
        command = [sys.executable, EXAMPLE / "token_statistics.py", run]
        output = subprocess.check_output(command, env=ray_environment(Path(scratch)), text=True, timeout=300)
    (query,) = re.findall(r"(?s)```sql\n(.*?)```", (EXAMPLE / "README.md").read_text())
    expected = rows(run, query)
    assert [step["looping_turns"] > 0 for step in expected] == [False, True, True, True]
    assert [json.loads(line) for line in output.splitlines() if line[0] == "{"] == list(map(pytest.approx, expected))
