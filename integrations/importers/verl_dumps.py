"""Rollouts from the files that verl writes to `trainer.rollout_data_dir` and `trainer.validation_data_dir`."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollscope.integrations.importers.json_files import Entry
from rollscope.integrations.importers.target import Target, derived_id
from rollscope.integrations.importers.transcripts import Call, Exchange, split_response
from rollscope.tracer import raw
from rollscope.tracer.format.records import (
    CompressionRow,
    DeliveryRow,
    RewardRow,
    SpanRow,
    ToolCallRow,
    TrajectoryRow,
    TurnRow,
)
from rollscope.tracer.operations import as_number
from rollscope.tracer.text import storable

MISSING = ["token ids", "masks", "logprobs", "times", "end_reason", "advantage"]

_OWN_KEYS = ("input", "output", "gts", "score", "step", "uid", "request_id")
_UID = re.compile(r"(.+)_(\d{1,9})_(\d{1,9})", re.DOTALL)  # The V1 trainer's: prompt, rollout, sequence.
_PADDING = re.compile(r"pad[0-9a-f]{32}_\d+_0")
_VALIDATION_NAME = re.compile(r"(?<![a-z])(val|valid|validation|eval|test)(?![a-z])", re.IGNORECASE)
_TRAINING_NAME = re.compile(r"train|rollout", re.IGNORECASE)


def is_dump_row(value: dict[str, Any]) -> bool:
    return "input" in value and "output" in value


@dataclass
class _Identity:
    key: str  # of the row alone, whatever its kind and its run's name
    trajectory_id: str
    step: int | None
    validate: bool
    group_id: str
    rollout_n: int
    inferred: list[str]


class DumpReader:
    """Takes the rows of one file."""

    def __init__(self, path: Path, name: str, target: Target, validate: bool | None) -> None:
        """`name` is the file as the run is to call it. Nothing in a dump says whether it is validation."""
        self._path, self._name, self._target, self._validate = path, name, target, validate
        self._step: int | None = None
        self._rollouts: dict[str, tuple[_Identity, dict[int, Entry]]] = {}
        self._seen: Counter[str] = Counter()
        self.padding_rows = self.rows_of_other_kind = 0

    def add(self, entry: Entry) -> None:
        """Raises `ValueError` for a row that is no rollout."""
        row = entry.value
        for key in ("input", "output"):
            if not isinstance(row[key], str):
                raise ValueError(f'its "{key}" is not text')
        step = _step_of(row, self._path)
        if step != self._step:  # Joined files can be far larger than memory.
            self.finish()
            self._step = step
        uid = _UID.fullmatch(row["uid"]) if isinstance(row.get("uid"), str) else None
        if uid and _PADDING.fullmatch(uid[0]):
            self.padding_rows += 1
            return
        identity = self._identify(row, uid)
        self._rollouts.setdefault(identity.trajectory_id, (identity, {}))[1][int(uid[3]) if uid else 0] = entry

    def finish(self) -> None:
        for identity, entries in self._rollouts.values():
            self._target.add(_rows_of(identity, [entries[number] for number in sorted(entries)], self._name))
        self._rollouts = {}

    def _identify(self, row: dict[str, Any], uid: re.Match[str] | None) -> _Identity:
        validate = self._is_validation(row) if self._validate is None else self._validate
        inferred = ["turns", "tool_calls", "status", *["validate"] * (self._validate is None)]
        if uid:
            group_id, rollout_n = storable(uid[1]), int(uid[2])
            key = derived_id(32, self._step, uid[1], rollout_n)
        else:
            # The legacy trainer names no group, and reorders its rows. Equal rollouts are told apart by counting them.
            group_id = derived_id(16, self._step, validate, row["input"])
            content = derived_id(32, self._step, row["input"], row["output"], _score_of(row), "reward" in row)
            self._seen.update((group_id, content))
            key, rollout_n = derived_id(32, content, self._seen[content]), self._seen[group_id] - 1
            inferred += ["group_id", "rollout_n"]
        # An equal row of the other kind is another rollout, unless it is from this very file.
        for known in self._target.imported_as(self._step, key):
            if known.validate == validate or known.file == self._name:
                self.rows_of_other_kind += known.validate != validate
                return _Identity(
                    key, known.trajectory_id, self._step, known.validate, known.group_id, rollout_n, inferred
                )
        trajectory_id = derived_id(32, self._target.path.name, validate, key)  # Two runs must not share an id.
        return _Identity(key, trajectory_id, self._step, validate, group_id, rollout_n, inferred)

    def _is_validation(self, row: dict[str, Any]) -> bool:
        """Validation always has `reward`. Training has it only if the reward function returns such a key."""
        if "reward" not in row or "request_id" in row:
            return False
        folder = self._path.absolute().parent.name
        return bool(_VALIDATION_NAME.search(folder) or not _TRAINING_NAME.search(folder))


def _step_of(row: dict[str, Any], path: Path) -> int | None:
    if row.get("step") is None:
        stem = path.name.partition(".")[0]
        return int(stem) if stem.isdecimal() and len(stem) < 19 else None
    step: int | None = as_number(int, row["step"])
    if step is None:
        raise ValueError('its "step" is not a whole number')
    return step


def _score_of(row: dict[str, Any]) -> float | None:
    score: float | None = as_number(float, row.get("score", row.get("reward")))
    return score


def _rows_of(identity: _Identity, entries: list[Entry], file: str) -> list[SpanRow | DeliveryRow]:
    """`entries` are one rollout's sequences. It has several if its loop compressed the context."""
    last, trajectory_id = entries[-1].value, identity.trajectory_id
    extras = {key: value for key, value in last.items() if key not in _OWN_KEYS}
    reward = _score_of(last)
    if reward is None and "score" in last:
        extras["score"] = last["score"]
    inferred = identity.inferred + ["compressions"] * (len(entries) > 1)
    metadata = {
        "imported": {
            "format": "verl_dump",
            "key": identity.key,
            "file": file,
            "line": entries[0].line,
            "inferred": inferred,
            "missing": MISSING,
        },
        "prompt_digest": derived_id(16, entries[0].value["input"]),
        **({"dataset": {"reward_model": {"ground_truth": last["gts"]}}} if "gts" in last else {}),
        **{key: last[key] for key in ("uid", "request_id") if key in last},
        "reward_extra_info": extras,
    }
    root = TrajectoryRow(
        trajectory_id=trajectory_id,
        span_id=derived_id(16, trajectory_id),
        name="invoke_agent",
        step=identity.step,
        status="ok",
        metadata=raw.encode(metadata),
        validate=identity.validate,
        group_id=identity.group_id,
        rollout_n=identity.rollout_n,
        agent="unknown",
        end_reason="unknown",
        reward=reward,
    )
    rows: list[SpanRow | DeliveryRow] = [root]
    replies: list[str] = []
    for entry in entries:
        prompt, exchanges = _new_part(entry.value, replies)
        if replies:
            rows.append(
                CompressionRow(**_child(root, "compress_context", len(replies)), turn=len(replies), kind="inferred")
            )
        for exchange in exchanges:
            rows += _turn_rows(root, len(replies), prompt, exchange)
            replies.append(exchange.reply)
            prompt = exchange.observation
    if reward is not None:
        rows.append(
            RewardRow(**_child(root, "reward"), reward=reward, metadata=raw.encode(metadata["reward_extra_info"]))
        )
    return rows


def _new_part(row: dict[str, Any], replies: list[str]) -> tuple[str, list[Exchange]]:
    """After a sliding window, a response begins with the earlier replies again. Those are context, not new turns."""
    exchanges = split_response(row["output"])
    repeated = exchanges[: len(replies)]
    if len(exchanges) > len(replies) and [exchange.reply for exchange in repeated] == replies:
        return row["input"] + "".join(old.reply + old.observation for old in repeated), exchanges[len(replies) :]
    return row["input"], exchanges


def _turn_rows(root: TrajectoryRow, turn: int, prompt: str, exchange: Exchange) -> list[SpanRow | DeliveryRow]:
    texts: dict[str, Any] = {"prompt_text": storable(prompt), "output_text": storable(exchange.reply)}
    rows: list[SpanRow | DeliveryRow] = [TurnRow(**_child(root, "chat", turn), turn=turn, **texts)]
    for position, call in enumerate(exchange.calls):
        rows.append(row := _call_row(root, turn, position, call))
        if call.result is not None:
            rows.append(DeliveryRow(trajectory_id=root.trajectory_id, span_id=row.span_id, step=root.step))
    return rows


def _call_row(root: TrajectoryRow, turn: int, position: int, call: Call) -> ToolCallRow:
    tool, error, result = (text and storable(text) for text in (call.tool, call.error, call.result))
    row = ToolCallRow(
        **_child(root, f"execute_tool {tool or ''}".strip(), turn, position), turn=turn, position=position
    )
    row.tool, row.arguments, row.result, row.status, row.error = (
        tool,
        storable(call.arguments),
        result,
        call.status,
        error,
    )
    if call.status == "ok" and result is None:
        row.metadata = raw.encode({"missing": "The dump ends before this call's result. It may not have run."})
    return row


def _child(root: TrajectoryRow, name: str, *place: int) -> dict[str, Any]:
    return {
        "trajectory_id": root.trajectory_id,
        "span_id": derived_id(16, root.trajectory_id, name, place),
        "parent_span_id": root.span_id,
        "name": name,
        "step": root.step,
        "status": "ok",
    }
