"""rollscope ui"""

import socket
from pathlib import Path

import click

from rollscope.cli.common import BadInput, directory_argument
from rollscope.queries import RunError
from rollscope.queries.discovery import find_runs

DEFAULT_PORT = 8501
PORTS_TRIED = 100

port_option = click.option(
    "--port",
    type=click.IntRange(1, 65535),
    help=f"The dashboard's port.  [default: the first free from {DEFAULT_PORT}]",
)


@click.command()
@directory_argument
@port_option
def ui(directory: Path, port: int | None) -> None:
    """Serve the dashboard on 127.0.0.1."""
    try:
        find_runs(directory.expanduser())
    except RunError as error:
        raise BadInput(error) from None
    port = choose_port(port)

    from rollscope.dashboard.server import serve  # Streamlit takes a second to import.

    serve(directory, port)


def choose_port(wanted: int | None) -> int:
    for port in [wanted] if wanted else range(DEFAULT_PORT, DEFAULT_PORT + PORTS_TRIED):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
    raise BadInput(f"Port {wanted or DEFAULT_PORT} is in use or not allowed. Choose another with --port.")
