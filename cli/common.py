"""What the commands share."""

import re
from pathlib import Path

import click

from rollscope.queries import RunError, Store

directory_argument = click.argument("directory", metavar="DIR", type=click.Path(path_type=Path, readable=False))

# Control characters other than newline and tab, and the marks that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class BadInput(click.ClickException):
    exit_code = 2

    def __init__(self, problem: object) -> None:
        super().__init__(printable(str(problem)))


def open_store(directory: Path) -> Store:
    try:
        return Store(directory)
    except RunError as error:
        raise BadInput(error) from None


def printable(text: str) -> str:
    """Recorded text must not drive the terminal. The escapes are JSON's, so JSON stays valid."""
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
