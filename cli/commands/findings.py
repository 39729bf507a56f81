"""rollscope findings"""

import json
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click

from rollscope.cli.common import BadInput, directory_argument, open_store
from rollscope.cli.limits import first, limit_option
from rollscope.queries import QueryError, Store
from rollscope.queries.checks.coverage import coverage_of_runs
from rollscope.queries.checks.findings import SEVERITIES, FindingGroup
from rollscope.queries.checks.summary import combine, summarise_runs
from rollscope.tracer.text import one_line

SHOWN_STEPS = 12
SHOWN_SIGNATURES = 5
COLOURS = {"error": "red", "warning": "yellow", "info": "blue"}


@click.command()
@directory_argument
@click.option("--step", "steps", type=int, multiple=True, help="Only this step. It can be repeated.")
@click.option("--job", type=int, metavar="N", help="This job's steps, with those that a later job went back on.")
@click.option("--severity", type=click.Choice(SEVERITIES), default="info", help="Leave out what is less severe.")
@click.option("--json", "as_json", is_flag=True, help="Print one array, with an object for each kind and signature.")
@limit_option
def findings(
    directory: Path, steps: tuple[int, ...], job: int | None, severity: str, as_json: bool, limit: int | None
) -> None:
    """Summarise what is worth a look, by step. Exits 1 if any training data is wrong, or cannot be read."""
    store, wanted = open_store(directory), SEVERITIES[: SEVERITIES.index(severity) + 1]
    store = _narrow(store, steps, job)
    try:
        by_run = {
            run: [group for group in found if group.severity in wanted]
            for run, found in _find(store, steps).items()
            if not steps or store.step_versions(run).keys() & steps
        }
        coverage = {} if as_json else coverage_of_runs(store, steps or None)
        damaged = {run for run in by_run if store.damaged_files(run, steps or None)}
    except QueryError as error:
        raise BadInput(f"Cannot read {directory}: {error}") from None

    groups = [group for found in by_run.values() for group in found]
    shown = first(groups, limit, "groups of findings")
    if as_json:
        described = [asdict(group) | {"run": group.example.run, "link": group.example.link} for group in shown]
        click.echo(json.dumps(described, indent=2))
    else:
        room = len(shown)
        for run, found in by_run.items():
            verdict = ": partly unreadable" if run in damaged else "" if found else ": no findings"
            click.secho(one_line(run) + verdict, bold=True)
            _print_groups(found[:room])
            room = max(0, room - len(found))
            if sentence := coverage[run].sentence:
                click.secho("\n" * bool(found) + sentence, fg=None if coverage[run].is_complete else "yellow")
    raise SystemExit(1 if damaged or store.unreadable or any(group.severity == "error" for group in groups) else 0)


def _find(store: Store, steps: tuple[int, ...]) -> dict[str, list[FindingGroup]]:
    by_run = summarise_runs(store, steps or None)
    if steps:
        return by_run
    from rollscope.queries.explain.live import early_warnings  # It imports scipy, which is slow.

    return {run: combine([*groups, *early_warnings(store, run)]) for run, groups in by_run.items()}


def _narrow(store: Store, steps: tuple[int, ...], job: int | None) -> Store:
    """A step or a job that does not exist has no findings, which must not pass for health."""
    if job is not None:
        if job not in (jobs := {each.number for run in store.runs.values() for each in run.jobs}):
            raise BadInput(f"There is no job {job} in {store.directory}. It has {len(jobs)}, counted from 1.")
        store = store.attempt(job)
    known = {step for run in store.runs for step in store.step_versions(run) if step is not None}
    for step in sorted(set(steps) - known):
        holders = [each.number for run in store.runs.values() for each in run.jobs if step in each.superseded_steps]
        if holders and job is None:
            raise BadInput(f"Step {step} was abandoned when training resumed. To see it, add --job {holders[-1]}.")
        there = f"Its steps go from {min(known)} to {max(known)}." if known else "It has no numbered step."
        raise BadInput(f"There is no step {step} in {store.directory}. {there}")
    return store


def _print_groups(groups: list[FindingGroup]) -> None:
    kinds = list(dict.fromkeys(group.kind for group in groups))
    for kind, members in groupby(sorted(groups, key=lambda g: kinds.index(g.kind)), key=lambda group: group.kind):
        signatures = list(members)
        label = click.style(signatures[0].severity, fg=COLOURS[signatures[0].severity])
        click.echo(f"\n{label} {kind}: {sum(group.count for group in signatures):,}")
        for group in signatures[:SHOWN_SIGNATURES]:
            click.echo(f"  {group.count:,} like: {one_line(group.example.detail)[:800]}")
            for name, text in (("by step", _by_step(group)), ("see", group.example.link)):
                if text:
                    click.echo(f"    {name}: {one_line(text)}")
        if hidden := len(signatures[SHOWN_SIGNATURES:]):
            click.echo(f"  and {hidden:,} other signatures, which --json lists")
        for advice in dict.fromkeys(group.advice for group in signatures):
            click.echo(f"  {advice}")


def _by_step(group: FindingGroup) -> str:
    latest = ", ".join(f"{step} ({group.by_step[step]:,})" for step in group.steps[-SHOWN_STEPS:])
    earlier = group.steps[:-SHOWN_STEPS]
    return f"{len(earlier):,} steps from {earlier[0]} on, then {latest}" if earlier else latest
