"""Amounts of bytes, as people write them."""

import re

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """`50GB` and `50G` are powers of 1000, `50GiB` is a power of 1024, and a bare number is bytes."""
    if match := _SIZE.fullmatch(text.strip()):
        power = "_kmgt".index((match[2] or "_").lower())
        if size := round(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return int(size)
    raise ValueError(f"{text!r} is no size. Give one such as 500MB, 50GB or 1.5TiB.")
