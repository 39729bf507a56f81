"""Onsets and phrases, on series and texts whose answers are known."""

import random
import re
from collections import defaultdict

import numpy as np
import pytest

from rollscope.queries.explain.analysis.onsets import find_changes
from rollscope.queries.explain.features import phrases
from rollscope.queries.explain.features.reading import Text

STEPS = np.arange(80)


def noise(seed, correlation=0.0):
    values = np.random.default_rng(seed).normal(size=len(STEPS))
    for step in STEPS[1:]:
        values[step] += correlation * values[step - 1]
    return values


@pytest.mark.parametrize("variances", [None, np.ones(len(STEPS))], ids=["metric", "mean of rollouts"])
def test_noise_that_is_correlated_from_step_to_step_is_rarely_a_change(variances):
    series = (noise(seed, 0.6) + noise(seed + 500) for seed in range(100))
    assert sum(bool(find_changes(values, variances, 1)) for values in series) <= 8


def test_a_jump_is_found_to_the_step_even_on_a_trend():
    for seed in range(10):
        trend, jump = find_changes(noise(seed) + STEPS / 6 - 9 * (STEPS >= 50), None, 1)
        assert (jump.onset, jump.is_abrupt, trend.is_abrupt) == (50, True, False)
        assert jump.size == pytest.approx(-9, abs=2)


def test_a_curve_of_learning_is_one_gradual_change():
    (change,) = find_changes(noise(0) + 30 * (1 - np.exp(-STEPS / 20)), None, 1)
    assert not change.is_abrupt
    assert change.onset <= 3


def test_an_outage_has_its_first_and_last_step_despite_steps_without_a_value():
    values = noise(1) + 8 * ((STEPS >= 30) & (STEPS <= 36))
    values[[3, 4, 33]] = np.nan
    (change,) = find_changes(values, np.ones(len(STEPS)), 1)
    assert (change.onset, change.last) == (30, 36)
    assert np.flatnonzero(change.after).tolist() == [30, 31, 32, 34, 35, 36]


@pytest.mark.parametrize("values", [[], [1.0], [2.0] * 30, [np.nan] * 30, [np.inf, 1, -np.inf] * 10])
def test_a_series_with_nothing_in_it_has_no_change(values):
    assert find_changes(np.array(values, float), None, 1) == []


def test_every_phrase_gets_one_key_and_can_be_found_again(monkeypatch):
    monkeypatch.setattr(phrases, "CHUNK_BYTES", 300)
    rng = random.Random(0)
    pieces = ["cat", "Cat", "x_1", " ", " ", "\n", "##", ".", "é", " 你好 ", ""]
    texts = [Text("reply", "", 0, "".join(rng.choices(pieces, k=rng.randrange(14)))) for _ in range(120)]
    expected = defaultdict(set)
    for row, text in enumerate(texts):
        words = re.findall(r"[你好]|\w+|[^\w\s]+", text.text.lower())
        for start in range(len(words)):
            for stop in range(start + 1, min(start + 3, len(words)) + 1):
                expected[tuple(words[start:stop])].add(row)

    rows_of = defaultdict(set)
    for posting in phrases.index_phrases(texts, range(len(texts)))[0].tolist():
        rows_of[posting >> phrases.ROW_BITS].add(posting % (1 << phrases.ROW_BITS))
    found = {}
    for key, rows in rows_of.items():
        ((spelled, _),) = phrases.locate([key], [texts[min(rows)]])
        found[tuple(re.findall(r"[你好]|\w+|[^\w\s]+", spelled.lower()))] = rows
    assert len(found) == len(rows_of)
    assert found == expected


def test_the_same_words_differ_by_channel_and_by_tool():
    texts = [Text("reply", "", 0, "ls"), Text("arguments", "shell", 0, "ls"), Text("arguments", "python", 0, "ls")]
    assert len(set(phrases.index_phrases(texts, [0, 0, 0])[0].tolist())) == 3
