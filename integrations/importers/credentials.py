"""Masks credentials in imported data. No config names them, so they are recognised by their keys and shapes."""

import re
from typing import Any

from rollscope.tracer.secrets import MASK, is_secret, register_settings

# Each credential that is registered slows all later masking, and signed URLs bring a new one with every span.
MAX_REGISTERED = 200
MAX_URL_LENGTH = 4096

_CARRIER = re.compile(r"""://[^\s"\\]+|(?:Bearer|Basic) (?=[\w.~+/=-]{0,64}[\d_=-])[\w.~+/=-]{8,}""")
_JSON_MEMBER = re.compile(r'"([\w.-]{1,64})":\s?"([^"\\\s]{16,})"')

_registered: dict[str, str] = {}


def without_credentials(value: Any, name: str = "") -> Any:
    if isinstance(value, str | list) and is_secret(name.rpartition(".")[2], value if isinstance(value, str) else "[]"):
        return MASK
    if isinstance(value, dict):
        return {key: without_credentials(item, key) for key, item in value.items()}
    if isinstance(value, list):
        if set(map(type, value)) <= {int, float}:  # Token ids are most of some files.
            return value
        return [without_credentials(item) for item in value]
    return _JSON_MEMBER.sub(_mask_member, _CARRIER.sub(_mask_carrier, value)) if isinstance(value, str) else value


def _mask_member(found: re.Match[str]) -> str:
    return found[0].replace(found[2], MASK) if is_secret(found[1], found[2]) else found[0]


def _mask_carrier(found: re.Match[str]) -> str:
    """A URL from its `://` on, or an authorization. Past the limits, all that could be a credential is masked."""
    text = found[0]
    if text in _registered:
        return _registered[text]
    if len(_registered) < MAX_REGISTERED and len(text) <= MAX_URL_LENGTH:
        masked: str = register_settings(text)
        if masked != text:
            _registered[text] = masked
        return masked
    if not text.startswith("://"):
        return f"{text.partition(' ')[0]} {MASK}"
    return re.sub(r"\?.+", f"?{MASK}", re.sub(r"^://[^/]*@", f"://{MASK}@", text))
