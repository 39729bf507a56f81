"""Finds every phrase of one to three words in many texts at once, as a 48-bit key.

A word is a run of letters and digits, a run of punctuation, or one Chinese or Japanese character. Case is ignored.
A key has the channel in its top three bits, then a bit for "more than one word", then a hash. The text is not kept:
`locate` finds a key again in a rollout that has it.
"""

import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rollscope.queries.explain.arrays import Array, distinct
from rollscope.queries.explain.features.reading import Text

CHANNELS = ("named", "reply", "arguments", "result", "observation", "prompt")  # The first is for all but phrases.
HASH_BITS = 44
ROW_BITS = 16
LONGEST_PHRASE = 3
CHUNK_BYTES = 1 << 18
SHORTEST_REPETITION = 12  # words

_BASE = 0x9E3779B97F4A7C15
_BYTES = [bytes([byte]) for byte in range(256)]
_CLASSES = np.array(
    [0 if b <= b" " else 1 if b.isalnum() or b == b"_" or b >= b"\x80" else 2 for b in _BYTES], np.uint8
)


class _Phrases(NamedTuple):
    keys: Array
    texts: Array  # the text that each is in
    starts: Array  # in bytes, with the texts joined by one byte
    stops: Array


def channel_of(keys: Array) -> Array:
    return keys >> np.uint64(HASH_BITS + 1)


def is_several_words(keys: Array) -> Array:
    return np.asarray(keys & np.uint64(1 << HASH_BITS), bool)


def index_phrases(texts: Sequence[Text], rows: Sequence[int]) -> tuple[Array, Array]:
    """Returns `key << ROW_BITS | row`, unsorted, and for each text the share of its three-word phrases that repeat."""
    postings, repetition = [np.empty(0, np.uint64)], np.zeros(len(texts))
    for start, stop in _chunks(texts):
        row_of = np.asarray(rows[start:stop], np.uint64)
        *shorter, longest = _phrases(texts[start:stop])
        found = [part.keys << np.uint64(ROW_BITS) | row_of[part.texts] for part in (*shorter, longest)]
        postings.append(distinct(np.concatenate(found)))
        in_texts = distinct(longest.keys << np.uint64(ROW_BITS) | longest.texts.astype(np.uint64))
        total = np.bincount(longest.texts, minlength=stop - start)
        different = np.bincount(in_texts.astype(np.uint16), minlength=stop - start)
        repetition[start:stop] = (total >= SHORTEST_REPETITION) * (1 - different / np.maximum(total, 1))
    return np.concatenate(postings), repetition


def locate(keys: Sequence[int], texts: Sequence[Text]) -> Iterator[tuple[str, Text]]:
    """Each of these phrases that is there, as it is spelled, with the first text that has it."""
    texts = [text for text in texts if text.channel == CHANNELS[keys[0] >> HASH_BITS + 1]]
    joined = b" ".join(text.text.encode() for text in texts)
    for part in _phrases(texts) if texts else []:
        for key in keys:
            for at in np.flatnonzero(part.keys == key)[:1]:
                yield joined[part.starts[at] : part.stops[at]].decode(errors="ignore"), texts[part.texts[at]]


def _chunks(texts: Sequence[Text]) -> Iterator[tuple[int, int]]:
    start = size = 0
    for index, text in enumerate(texts, 1):
        size += len(text.text) + 16  # which also keeps a chunk's texts countable in ROW_BITS
        if size >= CHUNK_BYTES or index == len(texts):
            yield start, index
            start, size = index, 0


def _phrases(texts: Sequence[Text]) -> list[_Phrases]:
    """Those of one word, of two and of three."""
    encoded = [text.text.encode() for text in texts]
    data = np.frombuffer(b" ".join(encoded).lower(), np.uint8)
    classes = _CLASSES[data]
    is_edge = np.ones(len(data) + 1, bool)
    is_edge[1:-1] = (classes[1:] != classes[:-1]) | ((data[1:] >= 0xE3) & (data[1:] <= 0xE9))
    edges = np.flatnonzero(is_edge)
    is_word = classes[edges[:-1]] > 0
    starts, stops = edges[:-1][is_word], edges[1:][is_word]

    # A polynomial hash, modulo 2**64, of every prefix gives that of each word by one subtraction.
    powers, inverses = _powers(len(data).bit_length())
    prefixes = np.zeros(len(data) + 1, np.uint64)
    np.cumsum(data * powers[: len(data)], out=prefixes[1:])
    words = _mix((prefixes[stops] - prefixes[starts]) * inverses[starts])

    owner = np.searchsorted(np.cumsum([len(text) + 1 for text in encoded]), starts, side="right")
    salts = np.array([zlib.crc32(text.tool.encode()) for text in texts], np.uint64)
    channels = np.array([CHANNELS.index(text.channel) << HASH_BITS + 1 for text in texts], np.uint64)
    found, hashes = [], salts[owner]
    for extra in range(LONGEST_PHRASE):
        count = max(len(words) - extra, 0)
        hashes = _mix(hashes[:count] + words[extra:])
        kept = np.flatnonzero(owner[:count] == owner[extra:])
        prefix = channels[owner[kept]] | np.uint64(bool(extra) << HASH_BITS)
        found.append(
            _Phrases(prefix | hashes[kept] >> np.uint64(64 - HASH_BITS), owner[kept], starts[kept], stops[kept + extra])
        )
    return found


def _mix(values: Array) -> Array:
    mixed: Array = (values ^ values >> np.uint64(31)) * np.uint64(_BASE)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(_BASE)
    return mixed


@functools.cache
def _powers(bits: int) -> tuple[Array, Array]:
    powers, inverses = (np.cumprod(np.full(1 << bits, base, np.uint64)) for base in (_BASE, pow(_BASE, -1, 1 << 64)))
    return powers, inverses
