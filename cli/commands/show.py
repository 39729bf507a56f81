"""rollscope show"""

from pathlib import Path

import click

from rollscope.cli.common import BadInput, directory_argument, open_store
from rollscope.cli.transcript import transcript
from rollscope.queries import QueryError, Replay, Store, load_replay
from rollscope.queries.checks.summary import findings_of_rollout
from rollscope.queries.conversation.replay import as_json, ids_starting_with
from rollscope.tracer.text import printable


@click.command()
@directory_argument
@click.argument("trajectory_id", metavar="ID")
@click.option("--turn", type=click.IntRange(min=0), help="Print only this turn, from 0, with its whole prompt.")
@click.option("--json", "is_json", is_flag=True, help="Print all that is on record, as one object.")
def show(directory: Path, trajectory_id: str, turn: int | None, is_json: bool) -> None:
    """Print one rollout as a conversation. The start of its ID is enough."""
    if is_json and turn is not None:
        raise BadInput("--json prints the whole rollout, so it cannot go with --turn.")
    store = open_store(directory)
    try:
        replay = _find(store, trajectory_id.strip())
        if is_json:
            click.echo(printable(as_json(replay)))
            return
        if turn is not None and all(other.turn != turn for other in replay.turns):
            known = f"Its last is {replay.turns[-1].turn}." if replay.turns else "It has none."
            raise BadInput(f"Rollout {replay.trajectory_id} has no turn {turn}. {known}")
        findings = findings_of_rollout(store, replay).rows
    except QueryError as error:
        raise BadInput(error) from None
    for line in transcript(replay, findings, turn):
        click.echo(line)


def _find(store: Store, prefix: str) -> Replay:
    if replay := load_replay(store, prefix):
        return replay
    ids = ids_starting_with(store, prefix)
    if len(ids) > 1:
        raise BadInput(f"Several ids start with {prefix!r}, such as {', '.join(ids)}. Give more of one.")
    if not ids or not (replay := load_replay(store, ids[0])):
        advice = 'To list some: rollscope sql DIR "SELECT trajectory_id, step, reward FROM trajectories"'
        raise BadInput(f"{store.directory} holds no rollout whose id starts with {prefix!r}. {advice}")
    return replay
