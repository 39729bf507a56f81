"""Credentials that the user configured, and their removal from whatever is stored or logged."""

import base64
import json
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "[masked]"
# A shorter value is masked in the saved config only: as a pattern it would match ordinary text.
MIN_LENGTH = 8

_SECRET_NAME = re.compile(
    r"((api|access|secret|private|license|subscription)[-_]?key|secret|password|passwd|credentials?|authorization"
    r"|cookie|(^|[-_])(auth|bearer|pass|pat|sig|signature)|_pwd|(?<![eb]os_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!end_)(?<!stop_)token)$",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_URL_USER = re.compile(r"://([^/\s:@]*:[^/\s]+)@")
_AUTHORIZATION = re.compile(r"\b(?:Bearer|Basic) ((?=\S*[\d_=-])[\w.~+/=-]{8,})")
_URL_PARAMETER = re.compile(r"[?&]([\w.-]+)=([^&#\s]+)")

_secrets: tuple[str, ...] = ()
_in_json: tuple[str, ...] = ()


def register_secret(value: str) -> None:
    """From now on, this process stores `[masked]` wherever `value` would have been."""
    global _secrets, _in_json
    # A server that echoes "Bearer abc" is as likely to echo "abc".
    forms = {value, unquote(value), quote(value, safe=""), re.sub(r"(?i)^(bearer|basic|token)\s+", "", value)}
    forms = {form for form in forms if len(form) >= MIN_LENGTH}
    _secrets = tuple(sorted({*_secrets, *forms}, key=len, reverse=True))
    _in_json = tuple(json.dumps(secret, ensure_ascii=False)[1:-1] for secret in _secrets)


def mask(text: str) -> str:
    for secret in _secrets:
        if secret in text:
            text = text.replace(secret, MASK)
    return text


def is_in_json(text: str) -> bool:
    """Whether a credential is in JSON text, where some of its characters may be escaped."""
    return any(map(text.__contains__, _in_json))


def mask_bytes(data: bytes) -> bytes:
    for secret in _secrets:
        data = data.replace(secret.encode(errors="surrogatepass"), MASK.encode())
    return data


def is_secret(name: str, value: str) -> bool:
    """Judge a setting by its name: `api_key` and `WANDB_KEY` are secrets, `prompt_key` and `eos_token` are not."""
    is_special_token = value.startswith("<") and value.endswith(">")
    return bool(value) and not is_special_token and bool(_SECRET_NAME.search(name) or name.endswith("_KEY"))


def register_settings(settings: Any, name: str = "") -> Any:
    """Register the credentials in nested settings, URLs included, and return a copy that is without them."""
    if isinstance(settings, Mapping):
        return {key: register_settings(value, str(key)) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [register_settings(item, name) for item in settings]
    if not isinstance(settings, str):
        return settings
    if is_secret(name, settings):
        register_secret(settings)
        return MASK
    for secret in _AUTHORIZATION.findall(settings):
        register_secret(secret)
        settings = settings.replace(secret, MASK)
    if "://" in settings:
        for user_and_password in _URL_USER.findall(settings):  # A server sees these as a Basic header.
            register_secret(base64.b64encode(unquote(user_and_password).encode(errors="replace")).decode())
        parameters = [value for key, value in _URL_PARAMETER.findall(settings) if key == "key" or is_secret(key, value)]
        for secret in _URL_PASSWORD.findall(settings) + parameters:
            register_secret(secret)
            settings = settings.replace(f":{secret}@", f":{MASK}@").replace(f"={secret}", f"={MASK}")
    return settings


def register_environment() -> None:
    # A variable such as GOOGLE_APPLICATION_CREDENTIALS holds the path of a secret, which is worth seeing in an error.
    register_settings({name: value for name, value in os.environ.items() if not os.path.exists(value)})  # noqa: PTH110
