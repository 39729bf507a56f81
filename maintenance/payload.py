"""The bulk of a rollout, its tokens and text, and what stands in their place once it is pruned."""

from collections.abc import Callable
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

PRUNED_TEXT = "[pruned]"
PRUNED_TAG = "$pruned"
# Arguments, and values inside JSON, stay up to this many characters.
SHORT = 256
# A list of this many objects, such as a call's events or a turn's attempts, stays at any length.
FEW_OBJECTS = 16

# The other lists hold a few numbers a turn, which the audit reads.
DROPPED = {
    "turns": ("new_prompt_ids", "output_ids", "logprobs", "masked"),
    "sequences": ("new_ids", "logprobs"),
    "updates": ("advantages", "logprobs"),
    "tool_calls": ("result_digest", "result_length"),
    "deliveries": ("text",),  # NULL stands for the call's result.
}
_REPLACED = ("result", "prompt_text", "output_text")
_JSON = ("metadata", "extras", "events", "attributes")
_OPAQUE_TAGS = {"$array", "$image", "$bytes", "$str", "$text"}


def strip(name: str, table: pa.Table, chosen: pa.Array) -> pa.Table:
    """The table `name` without the payload of the rows for which `chosen` is true."""
    for index, field in enumerate(table.schema):
        column = table[index]
        if field.name in DROPPED.get(name, ()):
            column = pc.if_else(chosen, pa.scalar(None, field.type), column)
        elif field.name in _REPLACED:
            column = pc.if_else(pc.and_(chosen, pc.is_valid(column)), PRUNED_TEXT, column)
        elif field.name == "arguments":
            column = _rewrite(column, chosen, lambda text: PRUNED_TEXT if len(text) > SHORT else text)
        elif field.name in _JSON:
            column = _rewrite(column, chosen, shorten_json)
        table = table.set_column(index, field, column)
    if name == "trajectories":
        if "pruned" in table.column_names:
            chosen, table = pc.or_(chosen, table["pruned"]), table.drop_columns("pruned")
        table = table.append_column("pruned", chosen)
    return table


def payload_bytes(name: str, footer: pq.FileMetaData) -> int:
    """About how much smaller a file would be without any payload."""
    total = 0
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            column = chunk.path_in_schema.partition(".")[0]
            is_long = column in ("arguments", *_JSON) and chunk.total_uncompressed_size > 2 * SHORT * group.num_rows
            if is_long or column in (*DROPPED.get(name, ()), *_REPLACED):
                total += chunk.total_compressed_size
    return total


def shorten_json(text: str) -> str:
    """Objects keep their keys, and so the numbers that statistics are made of. Long texts and arrays go."""
    if len(text) <= SHORT and '"blobs"' not in text:
        return text
    try:
        return msgspec.json.encode(_shorten(msgspec.json.decode(text))).decode()
    except (ValueError, RecursionError):
        return msgspec.json.encode({PRUNED_TAG: len(text)}).decode()


def _shorten(value: Any) -> Any:
    if isinstance(value, dict) and _OPAQUE_TAGS.isdisjoint(value):
        return {key: _shorten(member) for key, member in value.items()}
    if not isinstance(value, dict | list | str):
        return value
    if isinstance(value, list) and len(value) <= SHORT:
        value = [_shorten(member) for member in value]
        if len(value) <= FEW_OBJECTS and all(isinstance(member, dict) for member in value):
            return value
    size = len(value if isinstance(value, str) else msgspec.json.encode(value))
    return {PRUNED_TAG: size} if size > SHORT or (isinstance(value, dict) and "blobs" in value) else value


def _rewrite(column: pa.ChunkedArray, chosen: pa.Array, change: Callable[[str], str]) -> pa.Array:
    pairs = zip(column.to_pylist(), chosen.to_pylist(), strict=True)
    return pa.array([change(text) if text and is_chosen else text for text, is_chosen in pairs], column.type)
