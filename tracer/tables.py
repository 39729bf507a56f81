"""Rows as Arrow tables, with schemas derived from the classes in `records`."""

import functools
import typing
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
import pyarrow as pa

from rollscope.tracer.records import TABLES, Row

_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_(), bytes: pa.binary()}


@functools.cache
def schema(table: str) -> pa.Schema:
    hints = typing.get_type_hints(TABLES[table], include_extras=True)
    columns = [(name, _arrow_type(hints[name])) for name in TABLES[table].__struct_fields__]
    return pa.schema([*columns, ("writer", pa.string())])


def to_tables(rows: Iterable[Row], writer: str) -> dict[str, pa.Table]:
    """One table for each kind of row that is present."""
    by_table = defaultdict(list)
    for row in rows:
        by_table[row.table].append(row)
    return {table: _to_table(schema(table), members, writer) for table, members in by_table.items()}


def _to_table(columns: pa.Schema, rows: list[Row], writer: str) -> pa.Table:
    arrays = [_to_array([getattr(row, name) for row in rows], columns.field(name).type) for name in columns.names[:-1]]
    return pa.Table.from_arrays([*arrays, pa.repeat(writer, len(rows))], schema=columns)


def _to_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if not pa.types.is_list(kind):
        return pa.array(values, kind)
    offsets = np.cumsum([0, *(len(value or b"") for value in values)]) // kind.value_type.byte_width
    packed = pa.py_buffer(b"".join(filter(None, values)))
    items = pa.Array.from_buffers(kind.value_type, int(offsets[-1]), [None, packed])
    missing = pa.array([value is None for value in values])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=missing)


def _arrow_type(hint: Any) -> pa.DataType:
    if typing.get_origin(hint) is Annotated:
        (name,) = hint.__metadata__
        return pa.timestamp("us") if name == "timestamp" else pa.list_(pa.type_for_alias(name))
    return _SCALARS[(typing.get_args(hint) or (hint,))[0]]
