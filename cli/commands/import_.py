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
def import_(paths: tuple[Path, ...], into: Path, name: str | None, kind: str | None) -> None:
    """Read verl's rollout dumps, or OTLP JSON, into a run. Importing again adds only what is new."""
    from rollscope.integrations.importers.batch import Import, find_files, run_path
    from rollscope.integrations.importers.target import Target

    progress, sources = Progress(), [path.expanduser() for path in paths]
    try:
        files = find_files(sources)
        target = Target(run_path(sources, into.expanduser(), name).resolve())
        validate = None if kind is None else kind == "validation"
        reading = Import(target, validate=validate, warn=progress.warn, progress=progress.show)
        reading.read(files)
    except RunError as error:
        raise BadInput(error) from None
    finally:
        progress.clear()
    if not (target.new_spans or target.known_rollouts):
        raise BadInput(f"No rollout was found in {', '.join(map(str, paths))}, so nothing was written.")

    notes = {
        "were there already": target.known_rollouts,
        "rows of verl's padding are left out": reading.padding_rows,
        "lines or spans could not be read": reading.problems,
    }
    summary = f"Imported {target.new_rollouts:,} rollouts ({target.new_spans:,} spans) into {target.path}."
    click.echo(one_line(" ".join([summary, *(f"{count:,} {note}." for note, count in notes.items() if count)])))
    if reading.problems:
        raise SystemExit(1)
