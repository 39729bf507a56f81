"""rollscope watch"""

import time
from pathlib import Path

import click

from rollscope.cli.common import BadInput, after_option, directory_argument, open_store
from rollscope.integrations.webhook import Webhook
from rollscope.queries import QueryError, RunError, Store, problems
from rollscope.queries.reports.stuck import confirm_silence
from rollscope.tracer.stuck.diagnosis import Episodes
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
    episodes = Episodes(CLEAR_AFTER)
    click.echo(f"Watching {one_line(str(directory))}.", err=True)
    try:
        while True:
            try:
                store = store or Store(directory)
                store.refresh()
                messages = episodes.update(problems(store, after=after), time.monotonic())
            except (
                RunError,
                QueryError,
            ) as error:  # A shared filesystem comes back, and a watcher has to outlast that.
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
