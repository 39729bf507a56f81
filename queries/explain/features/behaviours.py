"""What is noted of each rollout, with no set-up: things that it did or met, and numbers."""

import functools
import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from rollscope.queries.explain.features.phrases import HASH_BITS
from rollscope.queries.explain.features.reading import Call, Rollout, Transcript, parse_json

Cause = Literal["model", "world", "unknown"]


class Family(NamedTuple):
    cause: Cause  # who is behind a change in it
    weight: float  # Of several that changed alike, the one with the most weight names the story.
    is_fault: bool = False  # More of it is bad in any run.
    is_outcome: bool = False  # It may only restate the reward.


FAMILIES = {
    "data": Family("world", 1.4),
    "repetition": Family("model", 1.35, is_fault=True),
    "scorer": Family("world", 1.3, is_fault=True),
    "bad_call": Family("model", 1.3, is_fault=True),
    "call": Family("model", 1.2),
    "arguments": Family("model", 1.15),
    "failure": Family("world", 1.1, is_fault=True),
    "truncation": Family("model", 1.05, is_fault=True),
    "prompt": Family("world", 1.05),
    "reply": Family("model", 1.0),
    "time": Family("world", 1.0),
    "length": Family("model", 0.95),
    "result": Family("unknown", 0.9, is_outcome=True),
    "observation": Family("unknown", 0.85, is_outcome=True),
    "order": Family("model", 0.85),
    "compression": Family("unknown", 0.85),
    "ending": Family("model", 0.8, is_outcome=True),
    "sameness": Family("model", 0.7),
    "training": Family("unknown", 0.7),
    "label": Family("unknown", 0.7),
    "finding": Family("unknown", 0.6, is_fault=True),
    "metadata": Family("unknown", 0.6, is_outcome=True),
    "component": Family("unknown", 0.4, is_outcome=True),
}


class Name(NamedTuple):
    """For a behaviour, `words` complete "rollouts that ...". For a measure they are a noun."""

    family: str
    words: str
    tool: str = ""


TOKENS = Name("length", "the response length in tokens")
CHARACTERS = Name("length", "the response length in characters")
LOGPROB = Name("training", "the logprob of a sampled token")
DIVERGENCE = Name("training", "the divergence between the engine and the trainer")
GENERATING_SECONDS = Name("time", "the generating time in seconds")
SCORING_SECONDS = Name("time", "the scorer's time in seconds")
TRUNCATED = Name("truncation", "are truncated at the response length limit")
REPEATS_TEXT = Name("repetition", "repeat the same words over and over in a reply")
IDENTICAL = Name("sameness", "are identical to another rollout of their group")

REPETITIVE = 0.5  # the share of a reply's three-word phrases that it has used before
REPEATS = 3
LONGEST_VALUE = 60
KEYS_OF_METADATA = 60
DEEPEST_KEY = 4
_ENDINGS = {
    "response_length": TRUNCATED,
    "max_turns": Name("truncation", "run out of turns (max_turns)"),
    "malformed_tool_call": Name("bad_call", "end on a malformed tool call"),
}
_BAD_CALLS = {
    "malformed": "write a malformed tool call",
    "unknown_tool": "call an unknown tool",
    "dropped": "write a call that the loop drops",
}
# These identify a rollout or tell the time, and so differ between steps in every run.
_BOOKKEEPING = re.compile(
    r"(?i)(^|_)(id|uid|uuid|index|idx|seed|steps?|epoch|timestamp|at|digest)$"
    r"|^(imported|raw_prompt|prompt|ground_truth|rollout_n|missing)$"
)


@functools.lru_cache(maxsize=1 << 14)
def key_of(name: Name) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(name).encode(), digest_size=8).digest()) >> 64 - HASH_BITS


def observe(rollout: Rollout, transcript: Transcript) -> tuple[set[Name], dict[Name, float]]:
    """All but its phrases."""
    did = {*_ending(rollout), *_calls(transcript.calls), Name("data", f"are of the agent loop `{rollout.agent}`")}
    did |= {Name("compression", f"have their context compressed ({kind})") for kind in rollout.compressions or ()}
    did |= {Name("finding", f"have the finding {kind}") for kind in rollout.findings}
    replies = Counter(reply.text for reply in transcript.replies)
    if max(replies.values(), default=0) >= REPEATS and not transcript.calls:
        did.add(Name("repetition", "repeat a whole reply word for word"))

    measured = {
        TOKENS: rollout.tokens,
        CHARACTERS: rollout.characters if rollout.tokens is None else None,
        Name("length", "the number of turns"): rollout.turns,
        Name("length", "the number of tool calls"): len(transcript.calls),
        Name("prompt", "the prompt length in tokens"): rollout.prompt_tokens,
        GENERATING_SECONDS: rollout.generating_seconds,
        Name("training", "the age in steps of a rollout when it is trained on"): rollout.staleness,
        SCORING_SECONDS: rollout.scoring_seconds,
        LOGPROB: rollout.logprob,
        DIVERGENCE: rollout.divergence,
    }
    measures = {name: float(value) for name, value in measured.items() if value is not None}
    measures |= _call_measures(transcript.calls)
    for name, value in _metadata(rollout, transcript.calls):
        if isinstance(value, str):
            did.add(name._replace(words=f'have {name.words} "{value}"'))
        elif isinstance(value, bool) and name.family != "component":
            did.add(name._replace(words=f"have {name.words} {str(value).lower()}"))
        else:
            measures[name] = float(value)
    return did, measures


def _ending(rollout: Rollout) -> Iterator[Name]:
    if rollout.status != "ok":
        yield Name("failure", f"end with the status {rollout.status}{_quoted(rollout.error, ': ')}")
    elif rollout.end_reason not in (None, "answered", "unknown"):
        yield _ENDINGS.get(str(rollout.end_reason)) or Name("ending", f"end with {rollout.end_reason}")
    if rollout.scorer_error is not None:
        yield Name("scorer", f'have the scorer fail with "{rollout.scorer_error}"')
    if rollout.reward is not None and not math.isfinite(rollout.reward):
        yield Name("scorer", "get a reward that is NaN or infinite")
    if rollout.logprob is not None and math.isnan(rollout.logprob):
        yield Name("repetition", "have NaN logprobs")


def _calls(calls: list[Call]) -> Iterator[Name]:
    for call in calls:
        if call.status in _BAD_CALLS:
            yield Name("bad_call", _BAD_CALLS[call.status])
            if call.status == "unknown_tool":
                yield Name("bad_call", f"call the unknown tool `{call.tool}`", call.tool or "")
        elif call.status not in ("ok", "running"):
            failed = f"have a call to `{call.tool}` {'time out' if call.status == 'timeout' else 'fail'}"
            yield Name("failure", failed, call.tool or "")
            yield Name("failure", failed + _quoted(call.error, " with "), call.tool or "")
        elif call.result == "":
            yield Name("result", f"get an empty result from `{call.tool}`", call.tool or "")
    tools = [call.tool for call in calls if call.tool and call.status not in _BAD_CALLS]
    yield from (Name("call", f"call `{tool}`", tool) for tool in set(tools))
    yield from (Name("order", f"call `{then}` right after `{first}`", then) for first, then in set(pairwise(tools)))
    if tools:
        yield Name("order", f"call `{tools[0]}` first", tools[0])
        yield Name("order", f"call `{tools[-1]}` last", tools[-1])
    elif not calls:
        yield Name("order", "call no tool")
    for (tool, arguments, _), count in Counter((call.tool, call.arguments, call.result) for call in calls).items():
        if tool and arguments is not None and count >= REPEATS:
            yield Name("repetition", f"repeat the same call to `{tool}` {REPEATS} times or more", tool)


def _call_measures(calls: list[Call]) -> dict[Name, float]:
    values = defaultdict(list)
    for call in calls:
        if call.tool and call.status not in _BAD_CALLS:
            for family, words, value in (
                ("time", "the time in seconds of a call to `{}`", call.seconds),
                ("result", "the length in characters of a result of `{}`", call.result_characters),
                ("component", "the reward for a call to `{}`", call.reward),
            ):
                if value is not None:
                    values[family, words, call.tool].append(value)
    return {Name(family, words.format(tool), tool): sum(v) / len(v) for (family, words, tool), v in values.items()}


def _metadata(rollout: Rollout, calls: list[Call]) -> Iterator[tuple[Name, str | float]]:
    for path, value in _leaves(rollout.metadata):
        if "reward_extra_info" in path[:-1]:
            yield _component(path), value
        else:
            own = ".".join(path[path[0] == "dataset" :])
            yield Name("metadata" if path[0] == "extra_fields" else "data", f"`{own}`"), value
    yield from ((_component(path), value) for path, value in _leaves(rollout.reward_metadata))
    for path, value in _leaves(rollout.turn_metadata):
        yield Name("data" if path[0] == "sampling_params" else "metadata", f"`{'.'.join(path)}`"), value
    yield from ((Name("label", f"the label `{'.'.join(path)}`"), value) for path, value in _leaves(rollout.labels))
    for call in calls:
        for path, value in _leaves(call.metadata):
            yield Name("metadata", f"`{call.tool}`'s metadata `{'.'.join(path)}`", call.tool or ""), value


def _component(path: tuple[str, ...]) -> Name:
    return Name("component", f"the reward component `{'.'.join(k for k in path if k != 'reward_extra_info')}`")


@functools.lru_cache(maxsize=64)  # The rollouts of a group are read in a row, and share much.
def _leaves(metadata: str | None) -> list[tuple[tuple[str, ...], str | float]]:
    """Its numbers and short strings, each with its path."""
    found: list[tuple[tuple[str, ...], str | float]] = []
    waiting: list[tuple[tuple[str, ...], Any]] = [((), parse_json(metadata))]
    for path, value in waiting:
        if isinstance(value, dict) and len(path) < DEEPEST_KEY and len(waiting) < 4 * KEYS_OF_METADATA:
            waiting += [((*path, key), item) for key, item in value.items() if not _is_bookkeeping(key)]
        elif (path and isinstance(value, str) and len(value) <= LONGEST_VALUE) or (
            path and isinstance(value, int | float) and abs(value) < 1e30
        ):
            found.append((path, value))
    return found[:KEYS_OF_METADATA]


@functools.lru_cache(maxsize=1024)
def _is_bookkeeping(key: str) -> bool:
    return bool(_BOOKKEEPING.search(key)) or key.startswith("$")


def _quoted(error: str | None, joint: str) -> str:
    return f'{joint}"{error}"' if error else ""
