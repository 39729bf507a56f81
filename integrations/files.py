"""Reads the files that users type, as editors really save them."""

import codecs
from pathlib import Path

from rollscope.integrations.errors import ConfigError

MAX_CONFIG_BYTES = 4 << 20


def read_config_text(path: Path, named_by: str) -> str:
    """`named_by` is the key that holds the path, for the error."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path}: {error.strerror}. Correct {named_by}; a relative path starts at {Path.cwd()}."
        ) from None
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(
            f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MiB, so it is no config. Correct {named_by}."
        )
    # Windows PowerShell writes UTF-16 when output is redirected to a file.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    if not text.strip():
        raise ConfigError(f"{path} is empty. Fill it in, or correct {named_by}.")
    if text.lstrip().startswith("```"):
        raise ConfigError(f"{path} begins with a Markdown fence. Remove the ``` lines.")
    return text
