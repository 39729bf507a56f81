"""The official OTLP exporters, with their answers made visible.

They resolve the standard variables, encode, compress and connect. But they return only success or failure: they count
a redirect or a web page as success, ignore partial rejections, and give up after ten seconds. So each request's outcome
is taken from underneath them, and `sender.py` does the retrying.
"""

import email.utils
import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import requests
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.util.re import parse_env_headers

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.export.settings import Destination
from rollscope.tracer import secrets
from rollscope.tracer.text import one_line

QUOTED_CHARACTERS = 200
_VARIABLES = "OTEL_EXPORTER_OTLP_"
_ERROR_FIELDS = ("error", "errors", "detail")  # what a server that is no receiver may send with a 200
_UNTRUSTED = f"failed the TLS handshake. Check its scheme, or name its CA in {_VARIABLES}CERTIFICATE."
_SLOW = f"did not answer in time ({_VARIABLES}TIMEOUT sets the seconds)"


class Receipt(NamedTuple):
    rejected: int
    message: str


class Refused(Exception):
    """The same request would fail again. The message follows the destination's name, and ends with the fix."""


class TooLarge(Refused):
    """A smaller request may pass."""


class Unavailable(Exception):
    """The same request may pass later."""

    def __init__(self, problem: str, *, was_reached: bool, retry_after: float | None = None) -> None:
        super().__init__(problem)
        self.was_reached, self.retry_after = was_reached, retry_after


class Transport:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._outcome: Receipt | Exception | None = None
        # They would log each failure again, and a malformed header with its value.
        for name in ("opentelemetry.exporter.otlp", "opentelemetry.util.re", "opentelemetry.sdk.resources"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        _register_credentials(destination)
        self._exporter = self._connect()

    def send(self, spans: Sequence[ReadableSpan]) -> Receipt:
        self._outcome = Refused("was sent nothing, because the exporter could not encode the spans.")
        with suppress(Refused, Unavailable):
            self._exporter.export(spans)
        if isinstance(self._outcome, Receipt):
            return self._outcome
        if isinstance(self._outcome, Unavailable) and not self._outcome.was_reached:
            self.close()  # A gRPC channel would wait up to two minutes before it connects again.
            self._exporter = self._connect()
        raise self._outcome

    def close(self) -> None:
        self._exporter.shutdown()

    def _connect(self) -> Any:
        destination = self._destination
        for name, path in os.environ.items() if destination.headers is None else ():
            is_file_variable = name.startswith(_VARIABLES) and name.endswith(("_CERTIFICATE", "_CLIENT_KEY"))
            if is_file_variable and path and not os.access(path, os.R_OK):
                raise ConfigError(f"Cannot read {path}. Correct {name}.")
        try:
            return self._connect_grpc() if destination.protocol == "grpc" else self._connect_http()
        except Exception as error:  # The gRPC exporter's complaint about a compression derives from nothing narrower.
            raise ConfigError(f"{_quote(str(error))}. Correct the {_VARIABLES}* variables.") from None

    def _connect_http(self) -> Any:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        session: Any = requests.Session()
        request = session.request

        def observed(*args: Any, **kwargs: Any) -> requests.Response:
            kwargs.setdefault("verify", session.verify)  # Or REQUESTS_CA_BUNDLE would win over OTEL_*_CERTIFICATE.
            with self._observing():
                try:
                    response: requests.Response = request(*args, **kwargs | {"allow_redirects": False})
                except requests.RequestException as error:
                    raise self._http_failure(error) from None
                self._outcome = self._http_receipt(response)
            return response

        session.request = observed
        headers = self._destination.headers
        with _without_variables(_VARIABLES if headers is not None else ()):  # They are meant for another receiver.
            return OTLPSpanExporter(self._destination.endpoint, headers=headers, session=session)

    def _connect_grpc(self) -> Any:
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        import grpc
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

        exporter: Any = OTLPSpanExporter(self._destination.endpoint)
        export = exporter._client.Export  # There is no public way to see a response.

        def observed(*args: Any, **kwargs: Any) -> None:
            with self._observing():
                try:
                    self._outcome = _receipt(export(*args, **kwargs))
                except grpc.RpcError as error:
                    raise self._grpc_failure(error) from None
                except ValueError:
                    raise Refused(f"cannot be sent these headers. {self._destination.key_hint}") from None

        exporter._client = SimpleNamespace(Export=observed)
        return exporter

    @contextmanager
    def _observing(self) -> Iterator[None]:
        """An exception of ours ends the exporter's own retries. Some versions then swallow it."""
        try:
            yield
        except (Refused, Unavailable) as problem:
            self._outcome = problem
            raise

    def _http_failure(self, error: requests.RequestException) -> Exception:
        if isinstance(error, requests.exceptions.SSLError) and "EOF" not in str(error):
            return Refused(_UNTRUSTED)
        if isinstance(error, requests.exceptions.InvalidHeader):
            return Refused(f"cannot be sent these headers. {self._destination.key_hint}")
        if isinstance(error, requests.ReadTimeout):
            return Unavailable(_SLOW, was_reached=True)
        return Unavailable("cannot be reached", was_reached=False)

    def _http_receipt(self, response: requests.Response) -> Receipt:
        code, hint = response.status_code, self._destination.hint
        if 200 <= code < 300:
            if (answer := _parse_answer(response)) is None:
                raise Refused(f"answers, but not as an OTLP receiver. {hint}")
            return _receipt(answer)
        problem = f"answered HTTP {code}" + (f" ({reason})" if (reason := _http_reason(response)) else "")
        if code in (408, 429) or (code >= 500 and code != 501):
            raise Unavailable(problem, was_reached=True, retry_after=_retry_after(response))
        if code in (401, 403):
            raise Refused(f"{problem}. {self._destination.key_hint}")
        # The OpenTelemetry Collector answers 400 to a body that is too large.
        raise (TooLarge if code == 413 or "too large" in reason else Refused)(f"{problem}. {hint}")

    def _grpc_failure(self, error: Any) -> Exception:
        code, details = error.code().name, error.details() or ""
        problem, delay = f"answered {code} ({_quote(details)})", _grpc_delay(error)
        if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
            return Refused(f"{problem}. {self._destination.key_hint}")
        if code == "RESOURCE_EXHAUSTED" and delay is None and "larger than" in details:
            return TooLarge(f"{problem}. {self._destination.hint}")
        if code in ("INVALID_ARGUMENT", "NOT_FOUND", "UNIMPLEMENTED", "FAILED_PRECONDITION"):
            return Refused(f"{problem}. {self._destination.hint}")
        if code == "UNAVAILABLE" and "SSL_ERROR_SSL" in details:
            return Refused(_UNTRUSTED)
        if code == "UNAVAILABLE" and any(sign in details for sign in ("failed to connect", "resolv", "DNS")):
            return Unavailable("cannot be reached by gRPC", was_reached=False)
        return Unavailable(_SLOW if code == "DEADLINE_EXCEEDED" else problem, was_reached=True, retry_after=delay)


def _register_credentials(destination: Destination) -> None:
    """A receiver may quote them in an error."""
    secrets.register_environment()
    secrets.register_settings(destination.endpoint)
    for name in ("HEADERS", "TRACES_HEADERS"):
        for header, value in _headers_in(name).items():
            if not _is_routing(header, value):
                secrets.register_secret(value)


def routing_headers(destination: Destination) -> list[tuple[str, str]]:
    """Those that choose a tenant or a project behind one endpoint."""
    headers = _headers_in("HEADERS") | _headers_in("TRACES_HEADERS") if destination.headers is None else {}
    return sorted((header, value) for header, value in headers.items() if _is_routing(header, value))


def _headers_in(variable: str) -> dict[str, str]:
    return dict(parse_env_headers(os.environ.get(_VARIABLES + variable, ""), liberal=True))


def _is_routing(header: str, value: str) -> bool:
    is_credential = "key" in header or secrets.is_secret(header, value)
    return not is_credential and any(word in header for word in ("project", "tenant", "orgid", "org-id", "dataset"))


@contextmanager
def _without_variables(prefix: str | tuple[()]) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(prefix)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _receipt(answer: ExportTraceServiceResponse) -> Receipt:
    return Receipt(answer.partial_success.rejected_spans, _quote(answer.partial_success.error_message))


def _parse_answer(response: requests.Response) -> ExportTraceServiceResponse | None:
    answer, kind, body = ExportTraceServiceResponse(), response.headers.get("content-type", ""), response.content
    if "html" in kind:
        return None
    with suppress(DecodeError, json_format.ParseError, ValueError):
        if "json" in kind and body:
            fields = json.loads(body)
            if not isinstance(fields, dict) or any(map(fields.get, _ERROR_FIELDS)):
                return None
            json_format.Parse(body, answer, ignore_unknown_fields=True)
        elif body.strip().lower() != b"ok":
            answer.ParseFromString(body)
        return answer
    return None


def _http_reason(response: requests.Response) -> str:
    kind = response.headers.get("content-type", "")
    if "protobuf" in kind:
        with suppress(DecodeError):
            return _quote(Status.FromString(response.content).message)
    return "" if "html" in kind else _quote(response.text)


def _retry_after(response: requests.Response) -> float | None:
    value = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    return None


def _grpc_delay(error: Any) -> float | None:
    metadata = dict(error.trailing_metadata() or ())
    with suppress(DecodeError):
        found = [
            detail.value
            for detail in Status.FromString(metadata.get("grpc-status-details-bin", b"")).details
            if detail.Is(RetryInfo.DESCRIPTOR)
        ]
        if packed := next(iter(found), metadata.get("google.rpc.retryinfo-bin")):
            return float(RetryInfo.FromString(packed).retry_delay.ToMilliseconds()) / 1000
    return None


def _quote(text: str) -> str:
    return one_line(secrets.mask(text).strip()[:QUOTED_CHARACTERS])
