"""The bytes of each token. A tokenizer's `decode` loses those of a token that is only part of a character."""

import codecs
import functools
import re
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from rollscope.queries.conversation.templates import MARKERS, opens_message
from rollscope.queries.conversation.vocabularies import load_vocabulary
from rollscope.queries.store import Store
from rollscope.tracer.tokens.vocabulary import REPLACEMENT, Vocabulary

_TAG = re.compile(r"<.+>")  # such as <tool_call>, which Qwen adds without calling it special
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")  # as SentencePiece writes one
# Byte-level BPE writes each byte as a printable character: itself if it is one, and otherwise the next from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_OTHERS)}
# UTF-8 has no such byte, so it can fence a special token off from the text. Any other invalid byte reads the same.
_FENCE, _OTHER_INVALID = b"\xff", b"\xfe"


class Speller(dict[int, bytes]):
    """Maps a token's id to its bytes, which it works out on first use."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._file = msgspec.json.decode(vocabulary.serialised, type=_TokenizerFile)
        self._is_byte_level = (self._file.decoder or {}).get("type") == "ByteLevel"
        self.special = frozenset(
            token["id"] for token in self._file.added_tokens if token.get("special") or _TAG.fullmatch(token["content"])
        )
        added = [(token["id"], token["content"]) for token in self._file.added_tokens]
        markers = {token: name for token, name in added or enumerate(self._file.pieces) if name in MARKERS}
        self.openers = [token for token, name in markers.items() if opens_message(name)]
        size = 1 + max([*self._names, *(token for token, _ in added), len(self._file.pieces)])
        self._plain = _Table(size, self.__getitem__)
        self._fenced = _Table(
            size,
            lambda token: (
                _FENCE + markers[token].encode() + _FENCE
                if token in markers
                else self[token].replace(_FENCE, _OTHER_INVALID)
            ),
        )

    def spell(self, ids: ArrayLike) -> str:
        return self._plain.join(ids).decode(errors="replace")

    def parts(self, ids: ArrayLike) -> list[str]:
        """Text and a chat template's special tokens, by turns. Ordinary ids that spell such a token are text."""
        return [part.decode(errors="replace") for part in self._fenced.join(ids).split(_FENCE)]

    def spell_all(self, id_lists: pa.ListArray) -> list[str]:
        return [self.spell(ids) for ids in id_lists.to_numpy(zero_copy_only=False)]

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
        self[token] = (self._is_byte_level and self._raw_bytes(token)) or self._decoded(token)
        return self[token]

    def _decoded(self, token: int) -> bytes:
        once = self.vocabulary.decode([token])
        if REPLACEMENT in once:
            return self._raw_bytes(token) or once.encode()
        # Some decoders drop the space at the start of a text, so take what a second copy of the token adds.
        return self.vocabulary.decode([token, token])[len(once) :].encode()

    def _raw_bytes(self, token: int) -> bytes | None:
        name = self._names.get(token, "")
        if not self._is_byte_level and (match := _FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(match[1])
        return bytes(map(_BYTE_OF.__getitem__, name)) if _BYTE_OF.keys() >= set(name) else None

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        entries = msgspec.json.decode(self._file.model.vocab or b"{}")
        if isinstance(entries, dict):
            return {token: name for name, token in entries.items()}
        return {token: name for token, (name, _) in enumerate(entries)}  # Unigram lists names with their scores.


class _Table:
    """Each token's bytes, held as Latin-1 text because `str.join` is quicker than `bytes.join`."""

    def __init__(self, size: int, bytes_of: Callable[[int], bytes]) -> None:
        self._bytes_of = bytes_of
        self._texts = np.full(size + 1, None, object)
        self._texts[size] = ""  # for every id outside the vocabulary, such as a negative placeholder

    def join(self, ids: ArrayLike) -> bytes:
        indices = np.asarray(ids, np.int64).astype(np.uint32)
        texts = self._texts.take(indices, mode="clip").tolist()
        try:
            return "".join(texts).encode("latin-1")
        except TypeError:  # Some are used for the first time.
            for token in {token for token, text in zip(indices.tolist(), texts, strict=True) if text is None}:
                self._texts[token] = self._bytes_of(token).decode("latin-1")
            return self.join(indices)


class _Model(msgspec.Struct):
    vocab: msgspec.Raw = msgspec.Raw()


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[dict[str, Any]] = []
    pieces: list[str] = []  # in place of all the rest, for a tokenizer that has no tokenizer.json
    decoder: dict[str, Any] | None = None
    model: _Model = msgspec.field(default_factory=_Model)


def load_speller(store: Store, run: str, digest: str | None) -> Speller | None:
    """None if the run has no such tokenizer, or its file is damaged."""
    vocabulary = load_vocabulary(store, run, digest)
    return None if vocabulary is None else _speller_of(vocabulary)


_speller_of = functools.lru_cache(maxsize=4)(Speller)
