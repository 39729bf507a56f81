"""Spans from OTLP JSON, as tools really write it.

The specification asks for camelCase keys, hexadecimal ids and numeric enums. Protobuf's own JSON printers give base64
ids and enum names, some keep snake_case, and scripts flatten the attributes. All of these are taken.
"""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from rollscope.integrations.importers.credentials import without_credentials

Json = dict[str, Any]

_GROUPS = ("resourceSpans", "batches")  # The second is Grafana Tempo's.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST_NANOSECONDS = 2**63 - 1


@dataclass
class ForeignSpan:
    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    start: int | None  # nanoseconds
    end: int | None
    error: str | None  # "" for an error without a message
    attributes: Json
    events: list[Json]
    context: Json  # its resource, scope, kind and links
    file: str
    line: int


def is_otlp(value: Json) -> bool:
    return _groups(value) is not None


def read_spans(document: Json, file: str, line: int) -> Iterator[ForeignSpan | str]:
    """Each span, or what is wrong with it."""
    number = 0
    for group in _objects(_groups(document)):
        resource = _attributes(_object(group.get("resource")).get("attributes"))
        for scope in _objects(_get(group, "scopeSpans", "instrumentationLibrarySpans")):
            context = {
                "resource": resource,
                "scope": _object(_get(scope, "scope", "instrumentationLibrary")).get("name"),
            }
            for span in _as_list(scope.get("spans")):
                number += 1
                try:
                    yield _span(_object(span), context, file, line)
                except ValueError as error:
                    yield f"span {number} of this document {error}"


def _groups(value: Json) -> Any:
    found = _get(value, *_GROUPS)
    return _get(_object(value.get("result")), *_GROUPS) if found is None else found  # Jaeger's API wraps it.


def _span(span: Json, context: Json, file: str, line: int) -> ForeignSpan:
    trace_id, span_id = _id(span, "traceId", 16), _id(span, "spanId", 8)
    if trace_id is None or span_id is None:
        raise ValueError("has no traceId or no spanId")
    start, end = _time(span, "startTimeUnixNano"), _time(span, "endTimeUnixNano")
    status = span["status"] if isinstance(span.get("status"), dict) else {"code": span.get("status")}
    code = str(_get(status, "code", "statusCode")).upper()
    events = [
        {
            "name": str(event.get("name", "")),
            "time_ns": _time(event, "timeUnixNano") or start or 0,
            "attributes": _attributes(event.get("attributes")),
        }
        for event in _objects(span.get("events"))
    ]
    links = [link | {"attributes": _attributes(link.get("attributes"))} for link in _objects(span.get("links"))]
    message = without_credentials(str(_get(status, "message", "description") or ""))
    return ForeignSpan(
        trace_id,
        span_id,
        _id(span, "parentSpanId", 8),
        without_credentials(str(span.get("name") or "unnamed")),
        start,
        end,
        message if code == "2" or code.endswith("ERROR") else None,
        _attributes(span.get("attributes")),
        events,
        context | {key: value for key, value in (("kind", span.get("kind")), ("links", links)) if value},
        file,
        line,
    )


def _get(item: Json, *names: str) -> Any:
    for name in names:
        if name in item:
            return item[name]
    spellings = {_plain_key(name) for name in names}
    return next((value for key, value in item.items() if _plain_key(key) in spellings), None)


def _plain_key(key: str) -> str:
    return key.replace("_", "").lower()


def _id(span: Json, key: str, size: int) -> str | None:
    """Hexadecimal, base64, or a list of bytes. Zeros stand for none."""
    value = _get(span, key)
    if not value:
        return None
    data = None
    with suppress(ValueError, TypeError):
        if isinstance(value, list):
            data = bytes(value)
        elif isinstance(value, str):
            digits = value.removeprefix("0x").replace("-", "") if len(value) > 1.5 * size else value
            # Base64 without its padding is hexadecimal by chance only, and Jaeger drops an id's leading zeros.
            if re.fullmatch(rf"[0-9a-fA-F]{{1,{2 * size}}}", digits):
                data = bytes.fromhex(digits.zfill(2 * size))
            else:
                data = base64.b64decode(value.rstrip("=") + "=" * (-len(value.rstrip("=")) % 4), b"-_")
    if data is None or len(data) != size:
        raise ValueError(f"has a {key} that is not {size} bytes in hexadecimal or base64")
    return data.hex() if any(data) else None


def _time(item: Json, key: str) -> int | None:
    value = _get(item, key, key.removesuffix("UnixNano"))
    if value in (None, "", 0, "0"):
        return None
    with suppress(ValueError, TypeError, KeyError, ArithmeticError):
        if 0 < (nanoseconds := _nanoseconds(value)) <= _LATEST_NANOSECONDS:
            return int(nanoseconds)
    raise ValueError(f"has a {key} that is no time")


def _nanoseconds(value: Any) -> Decimal | int:
    if isinstance(value, dict):  # JavaScript's 64-bit integer.
        return _long(value)
    if isinstance(value, str) and ":" in value:
        moment = datetime.fromisoformat(value)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
    number = Decimal(str(value))
    # In nanoseconds, a time in seconds, milliseconds or microseconds would be in the first weeks of 1970.
    return next((number * 10**shift for shift in (9, 6, 3) if 10**18 <= number * 10**shift < 4 * 10**18), number)


def _long(value: Json) -> int:
    return (int(value["high"]) << 32) + (int(value["low"]) & 0xFFFFFFFF)


def _attributes(items: Any) -> Json:
    pairs = items.items() if isinstance(items, dict) else ((i.get("key"), i.get("value")) for i in _objects(items))
    return {str(key): without_credentials(_value(value), str(key)) for key, value in pairs if key}


def _value(value: Any) -> Any:
    """An `AnyValue`, or a plain value."""
    if not isinstance(value, dict) or len(value) > 1:
        return value
    if not value:
        return None
    ((kind, inner),) = value.items()
    with suppress(ValueError, TypeError, KeyError, OverflowError):
        match _plain_key(kind):
            case "stringvalue" | "bytesvalue":
                return inner
            case "boolvalue":
                return inner in (True, "true", "True")
            case "intvalue":
                return _long(inner) if isinstance(inner, dict) else int(inner)
            case "doublevalue":
                return float(inner)
            case "arrayvalue":
                return [_value(item) for item in _as_list(inner.get("values") if isinstance(inner, dict) else inner)]
            case "kvlistvalue":
                return _attributes(inner.get("values") if isinstance(inner, dict) else inner)
    return value


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _objects(value: Any) -> list[Json]:
    return [item for item in _as_list(value) if isinstance(item, dict)]
