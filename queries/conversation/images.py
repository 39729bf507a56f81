"""The pictures inside raw metadata."""

import base64
import io
import json
from collections.abc import Iterator
from typing import Any

from PIL import Image

from rollscope.queries.store import Store

LONGEST_SIDE = 1024
MAX_PIXELS = 50_000_000
FILE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_FILE_STARTS = ("iVBORw0K", "/9j/", "R0lGOD", "UklGR")  # of those formats, in base64


def images_in(store: Store, run: str, json_text: str | None) -> list[bytes | None]:
    """Each as a PNG of our own making, or None where its bytes are missing or damaged."""
    if not json_text or not ('"$image"' in json_text or '"$bytes"' in json_text):
        return []
    return [_as_png(store, run, tag) for tag in _tags(json.loads(json_text))]


def _tags(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and ("$image" in value or _is_picture_file(value)):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tags(item)


def _is_picture_file(tag: dict[str, Any]) -> bool:
    return "$bytes" in tag and str(tag["$bytes"] or tag.get("start")).startswith(_FILE_STARTS)


def _as_png(store: Store, run: str, tag: dict[str, Any]) -> bytes | None:
    try:
        image = _open(store, run, tag)
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        file = io.BytesIO()
        image.convert("RGBA").save(file, "PNG", compress_level=1)
    except (OSError, ValueError, KeyError, TypeError, Image.DecompressionBombError):
        return None
    return file.getvalue()


def _open(store: Store, run: str, tag: dict[str, Any]) -> Image.Image:
    if "$bytes" in tag:
        return Image.open(io.BytesIO(_content(store, run, tag, "$bytes")), formats=FILE_FORMATS)
    width, height = tag["size"]
    if width * height > MAX_PIXELS:
        raise ValueError("too large to show")
    return Image.frombytes(tag["$image"], (width, height), _content(store, run, tag, "data"))


def _content(store: Store, run: str, tag: dict[str, Any], inline: str) -> bytes:
    if "blobs" not in tag:
        return base64.b64decode(tag[inline])
    rows = store.fetch("conversation/blobs", dict, run=run, digests=tag["blobs"])
    stored = {row["digest"]: row["data"] for row in rows}
    return b"".join(stored[digest] for digest in tag["blobs"])
