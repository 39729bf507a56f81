"""Runs users' checks on some rollouts of one step. The same code runs in a scan's own process and on Ray."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rollscope.maintenance.check_files import AnyCheck, CheckFile, SqlCheck
from rollscope.maintenance.labels import check_name
from rollscope.queries import QueryError, Replay, Store
from rollscope.queries.checks.own_checks import Noted, OwnCheck, as_label_value
from rollscope.queries.console.user_sql import rows_of
from rollscope.queries.conversation.replay import load_replays
from rollscope.queries.store.step_index import Step
from rollscope.tracer.format.records import LabelRow
from rollscope.tracer.secrets import mask

_NOT_LABELS = ("run", "step", "trajectory_id", "note")


class Batch(NamedTuple):
    run: str
    step: Step
    checks: dict[str, list[str]]  # by rollout, the names of those that have not seen it


class Outcome(NamedTuple):
    """What one check made of one rollout. Unless it failed there is a row, which marks the rollout as seen."""

    run: str
    trajectory_id: str
    check: str
    rows: list[LabelRow]
    error: str | None = None


def version_of(check: AnyCheck) -> str:
    """The `labels` view takes the name from it, to replace all that the check said before."""
    return f"{check.digest}:{check.name}"


def run_batch(store: Store, file: CheckFile, checks: Mapping[str, AnyCheck], batch: Batch) -> Iterator[Outcome]:
    wanted = defaultdict(list)
    for trajectory_id, names in batch.checks.items():
        for name in names:
            wanted[name].append(trajectory_id)
    for name, ids in wanted.items():
        if isinstance(check := checks[name], SqlCheck):
            yield from _run_sql(store, check, batch, ids)
    if any(isinstance(checks[name], OwnCheck) for name in wanted):
        for replay in load_replays(store, batch.run, batch.step, batch.checks):
            for name in batch.checks[replay.trajectory_id]:
                if isinstance(check := checks[name], OwnCheck):
                    yield _run_function(file, check, replay)


def check_columns(store: Store, check: SqlCheck) -> None:
    """Raises what is wrong with a query, before any step is read."""
    with store.scoped(steps=()) as cursor:
        if "trajectory_id" not in cursor.sql(check.sql).columns:
            raise ValueError("It must select trajectory_id.")


def _run_function(file: CheckFile, check: OwnCheck, replay: Replay) -> Outcome:
    place = replay.run, replay.trajectory_id, check.name
    try:
        result = check(replay)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        value, note = result if isinstance(result, Noted) else (result, None)
        return Outcome(*place, _rows(check, replay.trajectory_id, replay.step, {check.name: (value, note)}))
    except (Exception, SystemExit) as error:
        return Outcome(*place, [], mask(file.describe(error)))


def _run_sql(store: Store, check: SqlCheck, batch: Batch, ids: list[str]) -> Iterator[Outcome]:
    results = defaultdict(list)
    try:
        with store.scoped(run=batch.run, steps=[batch.step]) as cursor:
            result = rows_of(cursor.sql(check.sql))
            for row in result.objects():
                results[row["trajectory_id"]].append(row)
    except QueryError as error:
        message = mask(f"Step {batch.step}: {str(error).splitlines()[0]}")
        yield from (Outcome(batch.run, name, check.name, [], message) for name in ids)
        return
    for name in ids:
        try:
            yield Outcome(batch.run, name, check.name, _rows(check, name, batch.step, _labels(check, results[name])))
        except ValueError as error:
            yield Outcome(batch.run, name, check.name, [], str(error))


def _labels(check: SqlCheck, rows: list[dict[str, Any]]) -> dict[str, tuple[object, object]]:
    """`value` is the check's own label, or that in `name`. Without it each column is one, and a bare row is true."""
    labels: dict[str, tuple[object, object]] = {}
    for row in rows:
        if "value" in row:
            values = {check_name(str(row.get("name", check.name))): row["value"]}
        else:
            values = {name: value for name, value in row.items() if name not in _NOT_LABELS} or {check.name: True}
        for name, value in values.items():
            if value is not None and repr(labels.setdefault(name, (value, row.get("note")))[0]) != repr(value):
                raise ValueError(f"The query gives one rollout several values of {name}. Group it by trajectory_id.")
    return labels


def _rows(check: AnyCheck, trajectory_id: str, step: Step, labels: Mapping[str, tuple[Any, Any]]) -> list[LabelRow]:
    common: dict[str, Any] = {
        "trajectory_id": trajectory_id,
        "step": step,
        "source": check.source,
        "version": version_of(check),
    }
    rows = []
    for name, (value, note) in labels.items():
        if value is not None:
            text = as_label_value(value)
            severity = None if text in ("false", "0", "0.0", '""', "[]", "{}") else check.finding
            rows.append(LabelRow(**common, name=name, value=text, note=note and str(note), severity=severity))
    return rows or [LabelRow(**common, name=check.name)]
