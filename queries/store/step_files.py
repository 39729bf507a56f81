"""Keeps what was worked out from each step under the run's cache/ folder, for the next process that asks.

A file is used only if its step, and the code that made it, are unchanged. Any file may be missing or damaged, and a
run that cannot be written to is simply read again.
"""

import hashlib
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from rollscope.queries.store.step_index import Step
from rollscope.queries.store.store import Store

FOLDER = "cache"
FEWEST_ROLLOUTS = 1000  # A smaller run takes no longer to read again.


def by_step(
    store: Store,
    run: str,
    name: str,
    version: str,
    compute: Callable[[list[Step]], Iterable[tuple[Step, bytes]]],
    steps: Iterable[Step],
    rollouts_at_once: int,
    is_worth_keeping: Callable[[bytes], bool] = lambda _: True,
) -> Iterator[tuple[Step, bytes]]:
    """What is on disk comes first. `compute` is given the other steps, a batch at a time."""
    follower, stamps = store.runs[run], store.step_stamps(run)
    folder, missing = follower.directory.path / FOLDER / name, []

    def stamp(step: Step) -> bytes:
        return hashlib.blake2b(f"{version} {stamps.get(step)}".encode(), digest_size=16).digest()

    for step in steps:
        if (content := _read(folder / str(step), stamp(step))) is None:
            missing.append(step)
        else:
            yield step, content
    rollouts = len(follower.index.step_of)
    size = max(rollouts_at_once * len(stamps) // max(rollouts, 1), 1)
    for start in range(0, len(missing), size):
        for step, content in compute(missing[start : start + size]):
            if rollouts >= FEWEST_ROLLOUTS and is_worth_keeping(content):
                _write(folder / str(step), stamp(step), content)
            yield step, content


def digest_of_files(paths: Iterable[Path]) -> str:
    """A version for `by_step` that nobody has to remember to raise."""
    return hashlib.blake2b(b"".join(path.read_bytes() for path in sorted(paths)), digest_size=16).hexdigest()


def _header(stamp: bytes, content: bytes) -> bytes:
    return stamp + zlib.crc32(content).to_bytes(4)


def _read(path: Path, stamp: bytes) -> bytes | None:
    with suppress(OSError), path.open("rb") as file:
        header = file.read(len(stamp) + 4)
        if header.startswith(stamp) and header == _header(stamp, content := file.read()):
            return content
    return None


def _write(path: Path, stamp: bytes, content: bytes) -> None:
    scratch = path.with_name(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        try:
            for folder in (path.parent.parent, path.parent):  # One by one, so that a deleted run does not come back.
                folder.mkdir(exist_ok=True)
            scratch.write_bytes(_header(stamp, content) + content)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
