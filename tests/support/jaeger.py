"""A real Jaeger on loopback. conda-forge's is older than Jaeger's OTLP port, so a relay feeds its Zipkin port."""

import json
import shutil
import socket
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager

import pytest

from support.receivers import Receiver
from support.runs import eventually

needs_jaeger = pytest.mark.skipif(not shutil.which("jaeger-all-in-one"), reason="jaeger-all-in-one is not on PATH")

# Each of these would otherwise listen on every interface.
_PORTS = (
    *("admin.http.", "http-server.", "query.grpc-server.", "query.http-server."),
    *("collector.grpc-server.", "collector.http-server.", "collector.zipkin."),
    *(f"processor.{name}.server-" for name in ("jaeger-binary", "jaeger-compact", "zipkin-compact")),
)


@contextmanager
def jaeger(protocol="http/protobuf"):
    """Gives the relay, and a function that GETs from the query API."""
    with ExitStack() as held:
        ports = {flag: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for flag in _PORTS}
    flags = [f"--{flag}host-port=127.0.0.1:{port}" for flag, port in ports.items()]
    flags.append(f"--reporter.grpc.host-port=127.0.0.1:{ports['collector.grpc-server.']}")

    def get(path):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{ports['query.http-server.']}/api/{path}") as response:
                return json.load(response)
        except OSError:
            return None

    def relay(spans):
        url = f"http://127.0.0.1:{ports['collector.zipkin.']}/api/v2/spans"
        body = json.dumps(list(map(_as_zipkin, spans))).encode()
        urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})).close()

    # Jaeger traces its own queries, and would send those to the default port.
    command, environment = [shutil.which("jaeger-all-in-one"), *flags], {"JAEGER_DISABLED": "true"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: get("services"))
            with Receiver(protocol, keep=relay) as receiver:
                yield receiver, get
        finally:
            process.kill()


def _as_zipkin(span):
    tags = {key: str(value) for key, value in span["attributes"].items()}
    return {
        "traceId": span["trace_id"],
        "id": span["span_id"],
        "name": span["name"],
        "timestamp": span["start"] // 1000,
        "duration": max((span["end"] - span["start"]) // 1000, 1),
        "localEndpoint": {"serviceName": span["resource"]["service.name"]},
        "tags": tags if span["error"] is None else {**tags, "error": span["error"]},
        **({"parentId": span["parent"]} if span["parent"] else {}),
    }


def spans_in(get, trace_ids):
    """In the shape of `exported.recorded_spans`."""
    spans = (
        span
        for trace_id in trace_ids
        for trace in (get(f"traces/{trace_id}") or {}).get("data", [])
        for span in trace["spans"]
    )
    return sorted(
        (
            span["traceID"].zfill(32),
            span["spanID"],
            next((reference["spanID"] for reference in span["references"]), None),
            span["operationName"],
            span["startTime"] * 1000,
            any(tag["key"] == "error" for tag in span["tags"]),
        )
        for span in spans
    )
