"""Text as it may be stored: valid UTF-8, with no credential in it."""

import traceback

from rollscope.tracer.secrets import mask


def is_unicode(text: str) -> bool:
    """False for text with a lone surrogate, one row of which would make DuckDB fail a whole query."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return True


def storable(text: str) -> str:
    text = mask(str.__str__(text))
    return text if is_unicode(text) else text.encode(errors="backslashreplace").decode()


def describe_error(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = "<str() failed>"
    return storable(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def format_traceback(error: BaseException) -> str:
    return storable("".join(traceback.format_exception(error)))
