"""rollscope watch"""

import time
from pathlib import Path

import click

from rollscope.cli.common import BadInput, after_option, directory_argument, open_store
from rollscope.integrations.webhook import Webhook
from rollscope.queries import OpenCall, QueryError, RunError, Store
from rollscope.queries.reports.stuck import confirm_silence, problems_among, running_calls, was_lost
from rollscope.tracer.stuck.episodes import Episodes
from rollscope.tracer.text import one_line

POLL_SECONDS = 1.0
CLEAR_AFTER = 4.0


@click.command()
@directory_argument
@after_option
@click.option(
    "--webhook",
    "url",
    metavar="URL",
    envvar="ROLLSCOPE_WEBHOOK",
    show_envvar=True,
    help='Also post each message there as {"text": ...}, which Slack accepts.',
)
def watch(directory: Path, after: float | None, url: str | None) -> None:
    """Report each problem once when it starts and once when it clears, until Ctrl-C."""
    try:
        webhook = Webhook(url, warn=lambda problem: click.echo(problem, err=True)) if url else None
    except ValueError as error:
        raise BadInput(f"--webhook {error}") from None
    first = open_store(directory)
    confirm_silence(first)
    store: Store | None = first

    def went_with_its_process(call: OpenCall) -> bool:
        return store is None or was_lost(store, call)

    episodes = Episodes(CLEAR_AFTER, went_with_its_process)
    click.echo(f"Watching {one_line(str(directory))}.", err=True)
    try:
        while True:
            try:
                store = store or Store(directory)
                store.refresh()
                calls = running_calls(store, after=after)
                messages = episodes.update(problems_among(store, calls), calls, time.monotonic())
            except (RunError, QueryError) as error:  # A shared filesystem comes back.
                if store is not None:
                    click.echo(f"{one_line(str(error))} Trying again.", err=True)
                store, messages = None, []
            for message in messages:
                click.echo(f"[{time.strftime('%H:%M:%S')}] {message}")
                if webhook:
                    webhook.post(message)
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        return
