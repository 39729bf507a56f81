"""Remembers what a destination already has, so that an export carries on where the last one stopped.

An entry is written after its delivery. So a kill in between repeats one request, and loses nothing.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from rollscope.integrations.errors import ConfigError
from rollscope.queries import Store

KEY_BYTES = 8


def key_of(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=KEY_BYTES).digest()


class Ledger:
    """One file of keys for each step, so that only the step at hand is in memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def open(cls, store: Store, run: str, destination: str, *, state: Path | None, again: bool) -> Self:
        """It lies in the run, unless that is read-only or a `.duckdb` file. `destination` must hold no credential."""
        path = store.runs[run].directory.path
        if state is None and store.directory.is_dir() and os.access(path, os.W_OK):
            folder = path / "exports" / key_of(destination).hex()
        else:
            source = str(path) if store.directory.is_dir() else (str(store.directory.resolve()), run)
            folder = (state or _user_state()) / key_of(source, destination).hex()
        try:
            if again and folder.exists():
                shutil.rmtree(folder)
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise _unwritable(folder, error) from None
        return cls(folder)

    def keys(self, step: int | None) -> set[bytes]:
        try:
            data = self._file(step).read_bytes()
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise _unwritable(self.folder, error) from None
        return {data[start : start + KEY_BYTES] for start in range(0, len(data), KEY_BYTES)}

    def add(self, step: int | None, keys: Iterable[bytes]) -> None:
        try:
            with self._file(step).open("ab") as file:
                file.write(bytes(-file.tell() % KEY_BYTES) + b"".join(keys))  # A full disk can leave half a key.
        except OSError as error:
            raise _unwritable(self.folder, error) from None

    def remember(self, name: str, value: str) -> str:
        """The value that was first given for `name`."""
        file = self.folder / name
        try:
            if not (file.exists() and file.read_text()):
                file.write_text(value)
            return file.read_text()
        except OSError as error:
            raise _unwritable(self.folder, error) from None

    def _file(self, step: int | None) -> Path:
        return self.folder / f"step-{step}"


def _user_state() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "rollscope" / "exports"


def _unwritable(folder: Path, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot note what was sent in {folder}: {error.strerror}. Name another folder with --state.")
