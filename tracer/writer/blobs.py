"""Large arrays and images, kept once however often they recur.

Every rollout of a prompt has the same images, and each turn's routed experts begin with those of the turn before.
Pieces at fixed offsets, named by their content, cover both.
"""

import hashlib
import time

from rollscope.tracer.format.frames import Frame, Kind, encode_payload
from rollscope.tracer.format.layout import BLOB_MEMORY_SECONDS
from rollscope.tracer.format.records import BlobRow
from rollscope.tracer.writer.channel import Channel

PIECE_BYTES = 256 << 10
REMEMBERED_PIECES = 50_000  # About 6 MB of digests. A forgotten piece is merely stored again.


class BlobStore:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._stored: set[str] = set()
        self._forget_at = 0.0  # so that pruning can tell when no writer will name a piece again without storing it

    def store(self, data: bytes) -> list[str]:
        if len(self._stored) > REMEMBERED_PIECES or time.monotonic() > self._forget_at:
            self._stored, self._forget_at = set(), time.monotonic() + BLOB_MEMORY_SECONDS
        digests = []
        for start in range(0, len(data), PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            digest = hashlib.sha256(piece).hexdigest()[:32]
            if digest not in self._stored:
                frame = Frame(Kind.FINAL, 0, encode_payload(BlobRow(digest=digest, data=piece)))
                if self._channel.send(frame, is_bulk=True):
                    self._stored.add(digest)
            digests.append(digest)
        return digests
