import base64
import collections
import dataclasses
import datetime
import enum
import json
import threading

import duckdb
import numpy as np
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rollscope.tracer import raw, register_secret, secrets
from rollscope.tracer.losses import Losses

any_text = st.text(st.characters(exclude_categories=()) | st.characters(categories=["Cs"]))
scalars = (
    st.none() | st.booleans() | st.integers() | st.integers(-(2**80), 2**80) | st.floats() | any_text | st.binary()
)
keys = any_text | st.sampled_from(sorted(raw.TAGS)) | st.integers() | st.binary() | st.none()
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=4))
database = duckdb.connect()


def stored(value):
    return json.loads(raw.encode(value))


@given(values)
def test_plain_values_come_back_exactly(value):
    assert repr(raw.decode(raw.encode(value))) == repr(value)


@given(values)
def test_the_text_is_strict_json_that_duckdb_reads(value):
    text = raw.encode(value)
    json.loads(text, parse_constant=pytest.fail)
    assert database.execute("SELECT json_valid(?)", [text]).fetchall() == [(True,)]


@given(values, st.text(min_size=8, max_size=10), st.booleans())
def test_the_short_cut_for_plain_values_agrees_with_the_walk(value, secret, as_key):
    assert raw.encode(value) == raw.dump(raw.snapshot(value))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_secrets", "_in_json"):
            patch.setattr(secrets, name, ())
        register_secret(secret)
        holder = {f"<{secret}>": 1} if as_key else [f"<{secret}>"]
        assert raw.encode(holder) == raw.dump(raw.snapshot(holder)) != raw.dump(holder)


def test_json_stays_as_it_is():
    value = {"b": [1, 2.5, None, True, "é\0"], "a": {"$ref": "#/x"}, "max": 2**64 - 1}
    assert list(stored(value).items()) == list(value.items())


def test_an_integer_too_long_to_print():
    assert raw.decode(raw.encode(-(10**6000))) == -(10**6000)


def test_a_cycle_says_how_far_up_it_points_and_a_shared_value_is_no_cycle():
    shared = [1]
    value = {"twice": [shared, shared], "children": []}
    value["children"].append(value)
    assert stored(value) == {"twice": [[1], [1]], "children": [{"$cycle": 2}]}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.float32("inf"), {"$float": "inf"}),
        (np.str_("a"), "a"),
        (np.datetime64("2020-01-02T00:00:00.000000000"), "2020-01-02T00:00:00.000000000"),
        ((1, 2), [1, 2]),
        ({3}, {"$set": [3]}),
        (collections.OrderedDict(a=1), {"a": 1}),
        ({(1, 2): 3}, {"$dict": [[[1, 2], 3]]}),
        (
            np.array([[1, np.nan]]),
            {"$array": "numpy", "dtype": "float64", "shape": [1, 2], "values": [[1.0, {"$float": "nan"}]]},
        ),
        (np.array([{"a": 1}]), {"$array": "numpy", "dtype": "object", "shape": [1], "values": [{"a": 1}]}),
        (
            torch.ones(1, dtype=torch.bfloat16, requires_grad=True),
            {"$array": "torch", "dtype": "bfloat16", "shape": [1], "values": [1.0]},
        ),
        (datetime.date(2020, 1, 2), {"$object": "datetime.date", "repr": "datetime.date(2020, 1, 2)"}),
        (range(10**12), {"$object": "builtins.range", "fields": {"start": 0, "stop": 10**12, "step": 1}}),
        (Image.new("L", (2, 1), 65), {"$image": "L", "size": [2, 1], "data": "QUE="}),
    ],
)
def test_other_types(value, expected):
    assert stored(value) == expected


def test_a_large_array_is_kept_whole():
    array = np.arange(60_000, dtype=np.int32).reshape(300, 200).T
    tag = stored(array)
    assert np.array_equal(np.frombuffer(base64.b64decode(tag["data"]), tag["layout"]).reshape(tag["shape"]), array)


def test_objects_keep_their_state():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        x: int

    class Model(pydantic.BaseModel, extra="allow"):
        y: int

    class Plain:
        def __init__(self):
            self.me, self._private = self, 3

    assert stored(Slotted(1))["fields"] == {"x": 1}
    assert stored(Model(y=2, z=3))["fields"] == {"y": 2, "z": 3}
    assert stored(Plain())["fields"] == {"me": {"$cycle": 1}, "_private": 3}
    assert stored(enum.Enum("Colour", "RED").RED)["fields"] == {"name": "RED", "value": 1}
    assert stored(collections.namedtuple("Point", "x")(4))["fields"] == {"x": 4}
    assert stored(ValueError("bad"))["fields"]["args"] == ["bad"]


def test_hostile_objects_raise_nothing_and_iterators_are_not_consumed():
    class Hostile:
        def __getattribute__(self, name):
            raise RuntimeError("no")

        def __repr__(self):
            raise RuntimeError("never")

    numbers = iter([1, 2])
    hostile, *others, last = stored([Hostile(), numbers, threading.Lock(), np, torch.empty(1, device="meta"), "kept"])
    assert hostile["error"] == "RuntimeError: no"
    assert all("repr" in other for other in others)
    assert (last, list(numbers)) == ("kept", [1, 2])


@pytest.mark.parametrize("width", [1, 2])
def test_endless_depth_and_exponential_sharing_are_cut_and_counted(width):
    value, losses = [], Losses()
    for _ in range(5000 if width == 1 else 60):
        value = [value] * width
    assert '{"$omitted":"builtins.list"}' in raw.encode(value, losses)
    assert list(losses.counts.values()) == [1]


def test_credentials_are_masked_wherever_they_are():
    register_secret("Bearer hunter2hunter2")
    secret = "hunter2hunter2"
    text = raw.encode(
        {secret: [f"a {secret}", secret.encode(), ValueError(secret), np.array([secret]), f"\ud800{secret}"]}
    )
    assert secret not in text + repr(raw.decode(text))
