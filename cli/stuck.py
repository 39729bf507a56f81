"""rollscope stuck"""

import json
import math
from dataclasses import asdict
from pathlib import Path

import click

from rollscope.cli.common import directory_argument, one_line, open_store
from rollscope.queries import OpenCall, stuck_calls
from rollscope.queries.stuck import CAUSES

SHOWN_ARGUMENT_CHARACTERS = 400


@click.command()
@directory_argument
@click.option("--after", type=click.FloatRange(min=0), metavar="SECONDS", help="The age at which a call is stuck.")
@click.option("--json", "as_json", is_flag=True, help="Print one array of objects.")
def stuck(directory: Path, after: float | None, as_json: bool) -> None:
    """List the calls that have been open for too long, and why. Exits 1 if there are any."""
    if after is not None and math.isnan(after):
        raise click.BadParameter("nan is not a number of seconds.", param_hint="--after")
    calls = stuck_calls(open_store(directory), after=after)
    if as_json:
        click.echo(json.dumps([asdict(call) for call in calls], indent=2))
    else:
        click.echo("\n\n".join(map(_describe, calls)) or "No call is stuck.")
    raise SystemExit(1 if calls else 0)


def _describe(call: OpenCall) -> str:
    lines = [
        f"{call.kind} {call.name}: open for {call.age_seconds:.0f} s ({call.cause})",
        f"  {CAUSES[call.cause]}" + (f" It holds up {call.starves} other calls." if call.starves else ""),
        f"  run {call.run}, step {call.step}, trajectory {call.trajectory_id}, process {call.pid} on {call.host}",
    ]
    if call.arguments:
        is_cut = len(call.arguments) > SHOWN_ARGUMENT_CHARACTERS
        lines.append(f"  arguments: {call.arguments[:SHOWN_ARGUMENT_CHARACTERS]}{'…' if is_cut else ''}")
    lines += [f"    {frame}" for frame in call.stack]
    return "\n".join(map(one_line, lines))
