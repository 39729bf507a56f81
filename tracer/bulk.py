"""Large values: images, arrays, bytes and long texts. A row names them by digest, and they are stored apart from it.

Hashing and storing happen off the rollout's path. Until then the row holds a placeholder, which the writer process
replaces with the digests.
"""

import base64
import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rollscope.tracer.secrets import MAX_LENGTH, mask, mask_bytes, mask_known
from rollscope.tracer.text import storable

# An array up to this size is a list that SQL can index. A larger one is bytes, which are far cheaper to write.
MAX_LISTED_ARRAY = 4096
# Beyond this, the bytes of an array, an image or a file go to the `blobs` table.
MAX_INLINE_BYTES = 16 << 10
# So does a text in metadata of more characters than this. SQL can no longer read it there, so the limit is high.
MAX_INLINE_TEXT = 256 << 10
# A tool's result of more characters than this goes to `long_results`, from where the views put it back.
MAX_INLINE_RESULT = 64 << 10
PREVIEW_CHARACTERS = 4000
# An engine's array can grow with every turn. A digest of evenly spaced rows keeps the cost of a turn constant.
MAX_DIGESTED_BYTES = 4 << 20
MAX_DIGESTED_NUMBERS = 16 << 10  # of one that is lists, since reading those holds the GIL
# In place of the digests of a value that could not be stored.
MISSING = "missing"

BulkKind = Literal["bytes", "text", "result", "digest"]


class Bulk(NamedTuple):
    kind: BulkKind
    size: int  # the memory that it holds until it is read
    read: Callable[[], bytes]  # called later, in another thread
    source: object = None  # If several values have the same source at once, it is read only once.
    step: int | None = None


class Summarised:
    """Marks a value of whose large arrays only the shape and a digest are kept."""

    def __init__(self, value: object) -> None:
        self.value = value


@dataclass(frozen=True)
class BulkTags:
    """Builds the members of a large value's tag. `store` queues a value and returns its placeholder."""

    store: Callable[[Bulk], str]
    copies_images: bool = True

    def data(self, data: bytes) -> dict[str, Any]:
        return {"blobs": [self.store(Bulk("bytes", len(data), lambda: data))]}

    def file(self, data: bytes) -> dict[str, Any]:
        """`start` is enough to tell a picture from other bytes."""
        placeholder = self.store(Bulk("bytes", len(data), lambda: mask_bytes(data), data))
        start = base64.b64encode(mask_bytes(data[:MAX_LENGTH])[:12]).decode()
        return {"$bytes": None, "size": len(data), "start": start, "blobs": [placeholder]}

    def text(self, text: str) -> dict[str, Any]:
        placeholder = self.store(Bulk("text", len(text), lambda: _as_utf8(text), text))
        return {"$text": _start_of(text), "length": len(text), "blobs": [placeholder]}

    def image(self, image: Any) -> dict[str, Any]:
        image.load()  # Loading is not safe beside another thread's use of the image.
        # `_new` shares the pixels, and is not affected if the original is closed or resized.
        kept = image.copy() if self.copies_images else image._new(image.im)
        return {"blobs": [self.store(Bulk("bytes", 4 * image.width * image.height, kept.tobytes, kept.im))]}

    def digest(self, array: Any) -> dict[str, Any]:
        stride = -(-array.nbytes // MAX_DIGESTED_BYTES)
        placeholder = self.store(Bulk("digest", array.nbytes, lambda: _digest_of(_contiguous(array[::stride]))))
        return {"digest": placeholder} | ({"digest_stride": stride} if stride > 1 else {})

    def nested_lists(self, rows: Any) -> dict[str, Any] | None:
        """The summary of an array that came as lists of lists, or None if `rows` is not a large one."""
        shape: list[int] = []
        first = rows
        while type(first) is list and first and len(shape) < 8:
            shape.append(len(first))
            first = first[0]
        if len(shape) < 2 or type(first) not in (int, float) or (size := math.prod(shape)) <= MAX_LISTED_ARRAY:
            return None
        stride = -(-size // MAX_DIGESTED_NUMBERS)
        sample = rows[::stride]
        placeholder = self.store(Bulk("digest", 8 * size // stride, lambda: _digest_of(repr(sample).encode())))
        tag = {"$array": "list", "dtype": type(first).__name__, "shape": shape, "digest": placeholder}
        return tag | ({"digest_stride": stride} if stride > 1 else {})

    def result(self, text: str, step: int | None) -> tuple[str, str]:
        """What stands in the row for a long result, and the placeholder of its digest."""
        placeholder = self.store(Bulk("result", len(text), lambda: _as_utf8(text), text, step))
        end = storable(mask(text[-PREVIEW_CHARACTERS - MAX_LENGTH :])[-PREVIEW_CHARACTERS:])
        # With the digest in it, two previews are equal only if their results are.
        return f"{_start_of(text)}\n[… {len(text):,} characters in all, digest {placeholder} …]\n{end}", placeholder


def is_long(text: str) -> bool:
    return len(text) > (MAX_INLINE_BYTES if text.startswith("data:") else MAX_INLINE_TEXT)


def _start_of(text: str) -> str:
    """Masked before it is cut, since half a credential is not recognised."""
    return storable(mask(text[: PREVIEW_CHARACTERS + MAX_LENGTH])[:PREVIEW_CHARACTERS])


def _as_utf8(text: str) -> bytes:
    return mask_known(text).encode(errors="backslashreplace")


def _contiguous(array: Any) -> Any:
    return array if array.flags.c_contiguous else array.copy()  # Unlike `tobytes`, this lets go of the GIL.


def _digest_of(data: Any) -> bytes:
    return hashlib.sha256(data).hexdigest()[:16].encode()
