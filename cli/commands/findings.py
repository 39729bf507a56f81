"""rollscope findings"""

import json
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click

from rollscope.cli.common import BadInput, directory_argument, open_store
from rollscope.queries import QueryError
from rollscope.queries.checks.findings import SEVERITIES, FindingGroup
from rollscope.queries.checks.summary import summarise
from rollscope.tracer.text import one_line

SHOWN_STEPS = 12
SHOWN_SIGNATURES = 5
COLOURS = {"error": "red", "warning": "yellow", "info": "blue"}


@click.command()
@directory_argument
@click.option("--step", "steps", type=int, multiple=True, help="Only this step. It can be repeated.")
@click.option("--severity", type=click.Choice(SEVERITIES), default="info", help="Leave out what is less severe.")
@click.option("--json", "as_json", is_flag=True, help="Print one array, with an object for each kind and signature.")
def findings(directory: Path, steps: tuple[int, ...], severity: str, as_json: bool) -> None:
    """Summarise what is worth a look, by step. Exits 1 if any training data is wrong."""
    store, wanted = open_store(directory), SEVERITIES[: SEVERITIES.index(severity) + 1]
    try:
        by_run = {
            run: [group for group in summarise(store, run, steps or None) if group.severity in wanted]
            for run in sorted(store.runs)
        }
    except QueryError as error:
        raise BadInput(f"Cannot read {directory}: {error}") from None

    groups = [group for found in by_run.values() for group in found]
    if as_json:
        described = [asdict(group) | {"run": group.example.run, "link": group.example.link} for group in groups]
        click.echo(json.dumps(described, indent=2))
    else:
        for run, found in by_run.items():
            _print_run(run, found)
    raise SystemExit(1 if any(group.severity == "error" for group in groups) else 0)


def _print_run(run: str, groups: list[FindingGroup]) -> None:
    click.secho(one_line(run) + ("" if groups else ": no findings"), bold=True)
    kinds = list(dict.fromkeys(group.kind for group in groups))
    for kind, members in groupby(sorted(groups, key=lambda g: kinds.index(g.kind)), key=lambda group: group.kind):
        signatures = list(members)
        label = click.style(signatures[0].severity, fg=COLOURS[signatures[0].severity])
        click.echo(f"\n{label} {kind}: {sum(group.count for group in signatures):,}")
        for group in signatures[:SHOWN_SIGNATURES]:
            click.echo(f"  {group.count:,} like: {one_line(group.example.detail)[:400]}")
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
