"""The bytes of each token. A tokenizer's `decode` loses those of a token that is only part of a character."""

import codecs
import functools
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from rollscope.queries.audit import load_vocabulary
from rollscope.queries.store import Store
from rollscope.tracer.vocabulary import Vocabulary

REPLACEMENT = "\ufffd"
# Byte-level BPE writes each byte as a printable character: itself if it is one, and otherwise the next from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_OTHERS)}


class Speller(dict[int, bytes]):
    """Maps a token's id to its bytes, which it works out on first use."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._file = msgspec.json.decode(vocabulary.serialised, type=_TokenizerFile)
        self.special = frozenset(token["id"] for token in self._file.added_tokens)

    def spell(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.__getitem__, ids)).decode(errors="replace")

    def pieces(self, ids: list[int]) -> list[str]:
        """The text that each token adds. A character that is split over several goes to the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = [decoder.decode(self[token]) for token in ids]
        if pieces:
            pieces[-1] += decoder.decode(b"", final=True)
        return pieces

    def __bool__(self) -> bool:
        return True  # even before the first use

    def is_whole(self, token: int) -> bool:
        return self[token].decode(errors="replace").encode() == self[token]

    def __missing__(self, token: int) -> bytes:
        # Some decoders drop the space at the start of a text, so take what a second copy of the token adds.
        once = self.vocabulary.decode([token])
        text = self.vocabulary.decode([token, token])[len(once) :]
        self[token] = (self._raw_bytes(token) or once.encode()) if REPLACEMENT in once else text.encode()
        return self[token]

    def _raw_bytes(self, token: int) -> bytes | None:
        name = self._names.get(token, "")
        if match := re.fullmatch("<0x([0-9A-F]{2})>", name):  # SentencePiece's byte fallback
            return bytes.fromhex(match[1])
        return bytes(map(_BYTE_OF.__getitem__, name)) if _BYTE_OF.keys() >= set(name) else None

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        entries = msgspec.json.decode(self._file.model.vocab or b"{}")
        if isinstance(entries, dict):
            return {token: name for name, token in entries.items()}
        return {token: name for token, (name, _) in enumerate(entries)}  # Unigram lists names with their scores.


class _Model(msgspec.Struct):
    vocab: msgspec.Raw = msgspec.Raw()


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[dict[str, Any]] = []
    model: _Model = msgspec.field(default_factory=_Model)


def load_speller(store: Store, run: str, digest: str | None) -> Speller | None:
    """None if the run has no such tokenizer, or its file is damaged."""
    vocabulary = load_vocabulary(store, run, digest)
    return vocabulary and _speller_of(vocabulary)


_speller_of = functools.lru_cache(maxsize=4)(Speller)
