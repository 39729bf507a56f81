"""rollscope import"""

from pathlib import Path

import click

from rollscope.cli.common import BadInput
from rollscope.cli.progress import Progress
from rollscope.queries import RunError
from rollscope.tracer.text import one_line


@click.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@click.option("--into", type=Path, metavar="DIR", required=True, help="A folder of runs, or a run to add to.")
@click.option("--name", metavar="[PROJECT/]EXPERIMENT", help="The run's name.  [default: imported/<the source's>]")
@click.option(
    "--kind",
    type=click.Choice(["train", "validation"]),
    help="What the dumps hold.  [default: inferred from their keys and their folder's name]",
)
@click.option("--rootless", is_flag=True, help="Take OTLP traces without a root, and Harbor trials without a result.")
@click.option("--tokenizer", type=Path, metavar="MODEL", help="A model's folder, to read uni-agent's dumps as text.")
def import_(
    paths: tuple[Path, ...], into: Path, name: str | None, kind: str | None, rootless: bool, tokenizer: Path | None
) -> None:
    """Read verl's dumps or logs, uni-agent's dumps, ATIF or OTLP JSON into a run. A repeat adds only what is new."""
    from rollscope.integrations.importers.batch import Import, assign_runs
    from rollscope.integrations.importers.target import Target
    from rollscope.integrations.importers.uni_agent_dumps import load_tokenizer

    progress, validate = Progress(), None if kind is None else kind == "validation"
    has_rollouts = has_problems = has_held = False
    try:
        loaded = load_tokenizer(tokenizer.expanduser()) if tokenizer else None
        runs = assign_runs([path.expanduser() for path in paths], into.expanduser(), name, progress.warn)
        for run, files in runs.items():
            target = Target(run)
            reading = Import(target, validate=validate, warn=progress.warn, progress=progress.show, tokenizer=loaded)
            reading.read(files, rootless=rootless)
            progress.clear()
            has_problems |= bool(reading.problems)
            has_held |= bool(reading.held_traces)
            if target.new_spans or target.known_rollouts:
                has_rollouts = True
                click.echo(one_line(reading.summary()))
            if reading.metrics.new or reading.metrics.known:
                has_rollouts = True
                click.echo(one_line(reading.metrics.summary()))
    except RunError as error:
        progress.clear()
        raise BadInput(error) from None
    if not has_rollouts:
        raise BadInput(
            f"No {'whole ' * has_held}rollout was found in {', '.join(map(str, paths))}, so nothing was written."
        )
    if has_problems:
        raise SystemExit(1)
