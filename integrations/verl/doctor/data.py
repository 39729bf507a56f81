"""The datasets, read with Arrow. verl's own class would write a cache, and may tokenise every row."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from glob import glob
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from omegaconf import DictConfig, ListConfig
from verl.utils.dataset.rl_dataset import get_dataset_class

from rollscope.integrations.errors import suggest
from rollscope.integrations.verl.doctor.report import Report, first_cause

SAMPLE_ROWS = 200
MAX_SOURCES = 32


@dataclass
class Rows:
    """What matters of one split's files."""

    key: str
    count: int = 0
    sample: list[dict[str, Any]] = field(default_factory=list)  # the first rows, whole
    # How many rows name each. The loop None stands for rows with no `agent_name` column.
    loops: Counter[str | None] = field(default_factory=Counter)
    tools: Counter[str] = field(default_factory=Counter)
    by_source: dict[str, dict[str, Any]] = field(default_factory=dict)  # the first row of each `data_source`
    has_more_sources: bool = False

    def takes_source(self, source: object) -> bool:
        if str(source) in self.by_source:
            return False
        self.has_more_sources |= len(self.by_source) == MAX_SOURCES
        return not self.has_more_sources


def read_rows(config: DictConfig, key: str, report: Report) -> Rows | None:
    given = config.data[key.removeprefix("data.")]
    if (config.data.get("custom_cls") or {}).get("path"):
        try:
            get_dataset_class(config.data)
        except Exception as error:
            report.add("error", "data", f"verl cannot load data.custom_cls: {first_cause(error)}")
        report.add(
            "unchecked", "data", "The rows come from data.custom_cls, which may make of the files what it likes."
        )
        return None
    rows, fix = Rows(key), f"{key}=FILE"
    for name in map(str, given if isinstance(given, ListConfig) else [given]):
        if "://" in name:
            report.add("unchecked", "data", f"{name} is not a local file.")
            return None
        paths = [name] if Path(name).is_file() else sorted(glob(os.path.expanduser(name)))  # noqa: PTH111, PTH207
        if not paths:
            report.add("error", "data", f"{key} names {name}, which does not exist.", fix)
            return None
        if not name.endswith((".parquet", ".json", ".jsonl")):
            report.add("error", "data", f"{key} names {name}. verl reads only .parquet, .json and .jsonl files.", fix)
            return None
        for path in paths:
            try:
                (_read_parquet if name.endswith(".parquet") else _read_json)(Path(path), rows)
            except (OSError, ValueError, pa.ArrowException) as error:
                report.add("error", "data", f"{path} cannot be read: {first_cause(error)}", fix)
                return None
    if None in rows.loops and len(rows.loops) > 1:  # Once any row has the column, the others hold None in it.
        rows.loops["None"] += rows.loops.pop(None)
    limit = config.data.get(key.removeprefix("data.").replace("_files", "_max_samples")) or -1
    rows.count = min(rows.count, limit) if limit > 0 else rows.count
    return rows if _has_prompts(config, rows, report) else None


def check_size(rows: Rows, report: Report) -> None:
    if rows.count:
        report.add("ok", "data", f"{rows.key} gives {rows.count} rows.")
    else:
        report.add("error", "data", f"{rows.key} gives no rows, so the dataloader is empty.", f"{rows.key}=FILE")


def _has_prompts(config: DictConfig, rows: Rows, report: Report) -> bool:
    column = config.data.prompt_key
    if not rows.sample:
        return True
    first = rows.sample[0]
    if column not in first:
        chats = [name for name, value in first.items() if _is_chat(value)]
        message = f"{rows.key} has no column {column}. {'' if chats else suggest(column, first)}".strip()
        report.add("error", "data", message, *(f"data.prompt_key={name}" for name in chats[:1]))
        return False
    if not _is_chat(first[column]):
        report.add("error", "data", f"The column {column} of {rows.key} must hold lists of {{role, content}}.")
        return False
    return True


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def _read_parquet(path: Path, rows: Rows) -> None:
    with pq.ParquetFile(path) as file:
        rows.count += file.metadata.num_rows
        if (wanted := SAMPLE_ROWS - len(rows.sample)) > 0:
            rows.sample += [row for batch in islice(file.iter_batches(wanted), 1) for row in batch.to_pylist()]
        _read_sources(file, rows)
        if "agent_name" not in file.schema_arrow.names:
            rows.loops[None] += file.metadata.num_rows
        for batch in file.iter_batches(columns=["agent_name", "extra_info.tools_kwargs", "extra_info.tool_selection"]):
            columns = pa.Table.from_batches([batch]).flatten()
            if "agent_name" in columns.column_names:
                rows.loops += _counts(columns["agent_name"])
            if "extra_info.tool_selection" in columns.column_names:
                selections = columns["extra_info.tool_selection"]
                rows.tools += Counter() if pa.types.is_null(selections.type) else _counts(pc.list_flatten(selections))
            # A struct has a field for every tool that any row names, and it is null in the other rows.
            for name, values in zip((named := columns.flatten()).column_names, named.columns, strict=True):
                if name.startswith("extra_info.tools_kwargs."):
                    rows.tools += {name.removeprefix("extra_info.tools_kwargs."): len(values) - values.null_count}


def _read_sources(file: Any, rows: Rows) -> None:
    """Whole rows, which may hold images, are read only up to the last one that brings a new source."""
    if "data_source" not in file.schema_arrow.names:
        if rows.sample and rows.takes_source(None):
            rows.by_source["None"] = rows.sample[0]
        return
    for group in range(file.num_row_groups):
        wanted = {}
        for index, source in enumerate(file.read_row_group(group, columns=["data_source"])[0].to_pylist()):
            if rows.takes_source(source):
                wanted[index], rows.by_source[str(source)] = str(source), {}
        batches, start = file.iter_batches(SAMPLE_ROWS, row_groups=[group]), 0
        while wanted:
            batch = next(batches)
            for index in [index for index in wanted if index < start + len(batch)]:
                (rows.by_source[wanted.pop(index)],) = batch.slice(index - start, 1).to_pylist()
            start += len(batch)


def _counts(values: Any) -> Counter[Any]:
    return Counter({str(item["values"]): item["counts"] for item in pc.value_counts(values).to_pylist()})


def _read_json(path: Path, rows: Rows) -> None:
    for row in _json_rows(path):
        if not isinstance(row, dict):
            raise ValueError("each row must be a JSON object")
        rows.count += 1
        if len(rows.sample) < SAMPLE_ROWS:
            rows.sample.append(row)
        if rows.takes_source(row.get("data_source")):
            rows.by_source[str(row.get("data_source"))] = row
        rows.loops[str(row["agent_name"]) if "agent_name" in row else None] += 1
        extra = row.get("extra_info")
        if isinstance(extra, dict):
            rows.tools.update({*(extra.get("tools_kwargs") or ()), *(extra.get("tool_selection") or ())})


def _json_rows(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8-sig") as file:
        is_array = file.read(1024).lstrip().startswith("[")
        file.seek(0)
        if is_array:
            yield from json.load(file)
            return
        for number, line in enumerate(file, 1):
            try:
                yield from [json.loads(line)] if line.strip() else []
            except ValueError as error:
                raise ValueError(f"line {number} is not JSON ({error})") from None
