"""Puts the digests of large values in the rows that name them.

A span does not wait for that. It is journalled at once with its placeholders, and again when they are all known.
"""

import re

import msgspec

from rollscope.tracer.bulk import MISSING
from rollscope.tracer.format.frames import Frame, Kind, decode_row, encode_payload
from rollscope.tracer.losses import Losses
from rollscope.tracer.writer.messages import placeholder_prefix

# Digests are forgotten when their row ends. This bounds those whose row never does, or no longer names them.
MAX_REMEMBERED = 50_000
NOT_STORED = (
    "large values (images, arrays, long texts) were not stored: they came faster than they could be written, "
    "the disk refused them, or their process ended first"
)


class Placeholders:
    def __init__(self, writer: str, losses: Losses) -> None:
        self._losses, self._prefix = losses, placeholder_prefix(writer).encode()
        self._pattern = re.compile(re.escape(placeholder_prefix(writer)) + r"(-?\d{1,18})")
        self._digests: dict[int, list[str]] = {}
        self._settled_up_to = 0.0  # A number up to this one that has no digests will never get any.
        self._held: dict[object, tuple[Frame, set[int]]] = {}  # by span, or by an object of its own for another row

    def stored(self, numbers: list[int], digests: list[str] | None) -> None:
        self._digests |= dict.fromkeys(numbers, digests or [MISSING])
        self.settle(numbers[0])
        while len(self._digests) > MAX_REMEMBERED:
            del self._digests[next(iter(self._digests))]

    def settle(self, up_to: float) -> None:
        self._settled_up_to = max(self._settled_up_to, up_to)

    def fill(self, frames: list[Frame]) -> list[Frame]:
        """What to journal now, of these frames and of those that were held."""
        ready = []
        for frame in frames:
            self._held.pop(frame.key, None)
            if self._prefix not in frame.payload:
                ready.append(frame)
                continue
            numbers = set(map(int, self._pattern.findall(frame.payload.decode("latin-1"))))
            self._held[frame.key or object()] = frame, numbers
            if frame.key and not self._are_settled(numbers):
                ready.append(frame._replace(kind=Kind.OPEN if frame.kind == Kind.OPEN else Kind.PROVISIONAL))
        for key in [key for key, (_, numbers) in self._held.items() if self._are_settled(numbers)]:
            ready.append(self._filled(*self._held.pop(key)))
        return ready

    def _are_settled(self, numbers: set[int]) -> bool:
        return all(number <= self._settled_up_to or number in self._digests for number in numbers)

    def _filled(self, frame: Frame, numbers: set[int]) -> Frame:
        def digests(found: re.Match[str]) -> str:
            return '","'.join(self._digests.get(int(found[1]), [MISSING]))  # Several stand only in a JSON list.

        row = decode_row(frame.payload)
        for name, value in msgspec.structs.asdict(row).items():
            if isinstance(value, str):
                setattr(row, name, self._pattern.sub(digests, value))
        ended = numbers if frame.kind == Kind.FINAL else ()
        if missing := sum(self._digests.pop(number, [MISSING]) == [MISSING] for number in ended):
            self._losses.add(NOT_STORED, missing)
        return frame._replace(payload=encode_payload(row))
