"""The search for credentials that is too slow for a rollout's path, and so runs in the writer process.

Text is masked where a credential stands. Token ids are never changed, so a turn notes where they spell a known one.
"""

import functools
import re
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate

from rollscope.tracer.format.frames import Frame, Kind, decode_row, encode_payload
from rollscope.tracer.format.records import TurnRow
from rollscope.tracer.secret_patterns import find_by_position
from rollscope.tracer.secrets import mask_by_position
from rollscope.tracer.tokens.vocabulary import TokenTexts, Vocabulary

_TEXT_FIELDS = ("arguments", "result", "text", "error", "traceback", "metadata", "extras", "events", "attributes")
# A token decoded alone can lose a leading space, or be a part of a character. So these are left out of the search.
_UNRELIABLE = re.compile(r"[^!-~]")
_MARGIN_TOKENS = 16


class Masker:
    def __init__(self, tokenizer: bytes | None, secrets: tuple[str, ...]) -> None:
        self._tokenizer, self.secrets = tokenizer, secrets
        self._pieces = TokenTexts(lambda token: _UNRELIABLE.sub("", self._vocabulary.decode([token])))

    def mask(self, frame: Frame) -> Frame:
        if frame.kind == Kind.LOST:
            return frame
        row, is_changed = decode_row(frame.payload), False
        texts = {name: text for name in _TEXT_FIELDS if (text := getattr(row, name, None))}
        if texts and find_by_position("\n".join(texts.values())):
            is_changed = True
            for name, text in texts.items():
                setattr(row, name, mask_by_position(text))
        if self.secrets and self._tokenizer and isinstance(row, TurnRow):
            ids = memoryview((row.new_prompt_ids or b"") + (row.output_ids or b"")).cast("i").tolist()
            if numbers := list(self._locate(ids)):
                row.masked, is_changed = struct.pack(f"<{len(numbers)}i", *numbers), True
        return frame._replace(payload=encode_payload(row)) if is_changed else frame

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        """Loaded on first use: a large tokenizer takes a second and 100 MB."""
        return Vocabulary((self._tokenizer or b"").decode())

    def _locate(self, ids: list[int]) -> Iterator[int]:
        """Four numbers for each credential that `ids` spell, however it was split into tokens."""
        pieces = list(map(self._pieces.__getitem__, ids))
        text = "".join(pieces)
        for secret in self.secrets:
            wanted = _reliable(secret)
            if (at := text.find(wanted)) < 0:
                continue
            ends = list(accumulate(map(len, pieces)))
            while at >= 0:
                start = max(0, bisect_right(ends, at) - _MARGIN_TOKENS)
                stop = min(len(ids), bisect_left(ends, at + len(wanted)) + _MARGIN_TOKENS) if wanted else len(ids)
                start *= bool(wanted)
                before, found, after = self._vocabulary.decode(ids[start:stop]).partition(secret)
                if found:
                    yield from (start, stop, len(before), len(after))
                at = -1 if found or not wanted else text.find(wanted, at + len(wanted))


@functools.lru_cache(maxsize=1024)
def _reliable(secret: str) -> str:
    return _UNRELIABLE.sub("", secret)
