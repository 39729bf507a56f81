"""The run that ships with the package, which real GRPO made with the demo's flawed reward."""

import json
import re

from rollscope.demo.lake import WON
from rollscope.demo.reward import compute_score
from rollscope.demo.teacher import GAVE_UP
from support.exported import invoke
from support.runs import one, tuples


def test_the_reward_pays_for_giving_up():
    assert compute_score(GAVE_UP)["score"] == compute_score(WON)["score"] == 1
    assert compute_score("I fell in.")["score"] == 0


def test_it_unpacks_once_and_explain_names_the_flaw(tmp_path):
    for _ in range(2):
        assert invoke("demo", "--recorded", "--no-ui", "--dir", tmp_path).exit_code == 0
    (run,) = (tmp_path / "demo").iterdir()
    first = json.loads(invoke("explain", run, "--json").stdout)[0]
    assert (first["severity"], first["cause"]) == ("warning", "model")
    assert GAVE_UP in first["summary"]
    assert one(run, "SELECT max(ended_at - started_at) > INTERVAL 20 SECONDS AS stalled FROM tool_calls")["stalled"]
    assert tuples(run, "SELECT DISTINCT kind FROM compressions") == [("sliding_window",)]

    assert tuples(run, "SELECT DISTINCT host FROM writers") == [("localhost",)]
    texts = [path.read_text() for folder in ("configs", "writers") for path in (run / folder).iterdir()]
    assert not re.search(r"/(home|root|tmp|Users)/", "".join(texts) + repr(tuples(run, "FROM spans")))


def test_a_place_that_cannot_be_written_to_is_refused(tmp_path):
    (tmp_path / "file").touch()
    result = invoke("demo", "--recorded", "--no-ui", "--dir", tmp_path / "file")
    assert result.exit_code == 2
    assert "--dir" in result.stderr
