"""Spans a second and peak memory of an OTLP export: PYTHONPATH=tests python benchmarks/export_speed.py [RUN ...]

Each exporter runs in a process of its own, start-up included, against a receiver that only counts. The stock
`BatchSpanProcessor` is handed spans with the same attributes as fast as the SDK makes them, once with its default queue
and once with a queue that holds them all. Each RUN is exported as well.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.exported import record_many
from support.receivers import checked_spans

SIZES = (10_000, 100_000)
CACHE = Path(tempfile.gettempdir(), "rollscope-export-benchmark")
STOCK = """
import itertools, json, logging, sys
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

logging.disable()
url, count, queue, samples = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), json.load(sys.stdin)
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url), max_queue_size=queue))
tracer = provider.get_tracer("benchmark")
for span in itertools.islice(itertools.cycle(samples), count):
    tracer.start_span(span["name"], attributes=span["attributes"]).end()
provider.force_flush(3_600_000)
provider.shutdown()
"""


class Counter(BaseHTTPRequestHandler):
    spans, samples = 0, None

    def do_POST(self):
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        Counter.spans += sum(len(scope.spans) for group in request.resource_spans for scope in group.scope_spans)
        if Counter.samples is not None:
            Counter.samples += checked_spans(request)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def measure(label, arguments, stdin=""):
    Counter.spans, started = 0, time.monotonic()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdin=subprocess.PIPE, text=True, **quiet)
    process.stdin.write(stdin)
    process.stdin.close()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, label
    seconds, cpu, spans = time.monotonic() - started, usage.ru_utime + usage.ru_stime, Counter.spans
    if label:
        rates = f"{spans / seconds:>8,.0f} {spans / cpu:>12,.0f}"
        print(f"{label:<46} {spans:>9,} {rates} {usage.ru_maxrss / 1024:>8,.0f}", flush=True)


def generated(spans):
    """In a process of its own: a child's peak memory starts from its parent's."""
    run = CACHE / str(spans)
    if not (run / "complete").exists():
        shutil.rmtree(run, ignore_errors=True)
        subprocess.run([sys.executable, __file__, "--record", run, str(spans)], check=True)
        (run / "complete").touch()
    return run


def main():
    server = HTTPServer(("127.0.0.1", 0), Counter)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1/traces"
    with tempfile.TemporaryDirectory() as state:
        export = ["-m", "rollscope.cli", "export", "otlp", "--endpoint", url, "--state", state, "--again"]
        Counter.samples = []
        measure("", [*export, generated(SIZES[0]), "--step", 0])
        samples, Counter.samples = json.dumps(Counter.samples), None

        print(f"{'':<46} {'arrived':>9} {'a second':>8} {'a CPU second':>12} {'peak MB':>8}")
        for spans in SIZES:
            measure(f"rollscope, {spans:,} spans", [*export, generated(spans)])
        for name, queue in (("default queue", 2048), ("queue for all", SIZES[-1])):
            measure(f"stock, {SIZES[-1]:,} spans, {name}", ["-c", STOCK, url, SIZES[-1], queue], samples)
        for run in sys.argv[1:]:
            measure(f"rollscope, {run}", [*export, run])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--record"]:
        record_many(sys.argv[2], int(sys.argv[3]))
    else:
        main()
