"""What a segment holds. Readers choose files by it, without opening one."""

from collections import defaultdict
from collections.abc import Mapping

import pyarrow as pa
from msgspec import Struct


class StepContents(Struct, omit_defaults=True):
    step: int | None
    trajectories: list[str] = []  # those with a row of any table in this segment
    groups: list[str] = []  # of the rows in `trajectories`
    updated_groups: list[str] = []  # of the rows in `updates`


class Contents(Struct, omit_defaults=True):
    """The content of segment.json."""

    rows: dict[str, int]  # by table
    damaged: int  # journal records that could not be read
    steps: list[StepContents]
    pruned: dict[str, int] = {}  # by step, how many rollouts have lost the payload that they had in this segment


def contents_of(tables: Mapping[str, pa.Table], damaged: int = 0) -> Contents:
    found: dict[int | None, dict[str, set[str]]] = {}
    for name, table in tables.items():
        if "step" not in table.column_names:
            continue
        steps = table["step"].to_pylist()
        for step in set(steps) - found.keys():
            found[step] = defaultdict(set)
        columns = {"trajectory_id": "trajectories", "group_id": "updated_groups" if name == "updates" else "groups"}
        if name in ("updates", "phases"):  # Their step is the trainer's, and need not be any rollout's.
            del columns["trajectory_id"]
        for column in columns.keys() & table.column_names:
            for step, value in set(zip(steps, table[column].to_pylist(), strict=True)):
                if value is not None:
                    found[step][columns[column]].add(value)
    return Contents(
        {name: len(table) for name, table in tables.items()},
        damaged,
        [StepContents(step, **{key: sorted(values) for key, values in lists.items()}) for step, lists in found.items()],
    )
