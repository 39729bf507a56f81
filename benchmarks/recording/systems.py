"""The systems that are compared. Each builds a worker, and afterwards says what it stored."""

import contextlib
import json
import os
import socket
import sqlite3
import subprocess
import time
import urllib.request
from contextvars import ContextVar

import msgspec
import psutil
from opentelemetry.sdk.trace import TracerProvider
from verl.utils.rollout_trace import RolloutTraceConfig

from recording.environments import python_of
from recording.workload import Loop, Read, Server, Worker, config_for


class Stock:
    """verl with no tracing, and what every system has to offer."""

    spans_per_turn = spans_per_rollout = 0
    helper: psutil.Process | None = None  # a process that works for it
    polls_to_settle = False  # That polling is the benchmark's own cost.

    def __init__(self, shape, model, directory):
        self.directory = directory
        self.worker = self.build(shape, model)

    def build(self, shape, model):
        return Worker(config_for(shape, model, self.directory), Server())

    def switched_on(self):
        return contextlib.nullcontext()

    def settle(self, spans):
        """Return when all that was sent is stored, or will never be."""

    def close(self):
        """Returns the CPU seconds of the helper, if closing ends it."""

    def stored_spans(self):
        return 0

    def stored_bytes(self):
        return 0


class Rollscope(Stock):
    spans_per_turn, spans_per_rollout = 2, 1

    def build(self, shape, model):
        from rollscope.integrations.verl import TracedAgentLoopWorker

        traced = type("Traced", (TracedAgentLoopWorker, Worker), {})
        worker = traced(config_for(shape, model, self.directory), Server())
        self.recorder = worker.recorder
        assert self.recorder.flush()
        (status,) = self.recorder.directory.glob("writers/*.json")
        self.helper = psutil.Process(json.loads(status.read_text())["scribe_pid"])
        return worker

    def settle(self, spans):
        assert self.recorder.flush(600)

    def close(self):
        self.recorder.close(timeout=0)
        seconds = None
        with contextlib.suppress(psutil.NoSuchProcess):  # It seals its journal, and exits.
            while self.helper.status() != psutil.STATUS_ZOMBIE:
                seconds = cpu_seconds(self.helper)
                time.sleep(0.005)
        return seconds

    def stored_spans(self):
        from support.runs import tuples

        assert tuples(self.recorder.directory, "FROM losses") == []
        return tuples(self.recorder.directory, "SELECT count(*) FROM spans WHERE ended_at IS NOT NULL")[0][0]

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.recorder.directory.rglob("*") if path.is_file())


class _InSqlite(Stock):
    def ask(self, query):
        with contextlib.closing(sqlite3.connect(self.directory / self.database, timeout=60)) as database:
            return database.execute(query).fetchone()[0]

    def stored_spans(self):
        return self.ask("SELECT count(*) FROM spans")

    def stored_bytes(self):
        return self.ask("PRAGMA page_count") * self.ask("PRAGMA page_size")


class Mlflow(_InSqlite):
    """verl's own `rollout.trace.backend=mlflow`, with its default SQLite store and a queue long enough for a step."""

    spans_per_turn, spans_per_rollout, database = 3, 2, "mlflow.db"

    def build(self, shape, model):
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{self.directory / self.database}"
        os.environ["MLFLOW_ASYNC_TRACE_LOGGING_MAX_QUEUE_SIZE"] = "100000"
        self.directory.mkdir()
        RolloutTraceConfig.reset()
        RolloutTraceConfig.init("project", "experiment", "mlflow")
        RolloutTraceConfig.get_instance().backend = None
        return super().build(shape, model)

    @contextlib.contextmanager
    def switched_on(self):
        RolloutTraceConfig.get_instance().backend = "mlflow"
        yield
        RolloutTraceConfig.get_instance().backend = None

    def settle(self, spans):
        RolloutTraceConfig.get_client().flush_trace_async_logging()


_tracer = None
_tokens_sent = ContextVar("tokens_sent", default=0)


def _as_json(value):
    return msgspec.json.encode(value).decode()


class _OtelServer(Server):
    async def generate(self, request_id, *, prompt_ids, **request):
        attributes = {"openinference.span.kind": "LLM", "input.value": _as_json(prompt_ids[_tokens_sent.get() :])}
        with _tracer.start_as_current_span("generate", attributes=attributes) as span:
            output = await super().generate(request_id, prompt_ids=prompt_ids, **request)
            span.set_attribute("output.value", _as_json({"token_ids": output.token_ids, "log_probs": output.log_probs}))
        _tokens_sent.set(len(prompt_ids) + len(output.token_ids))
        return output


class OtelRead(Read):
    async def execute(self, instance_id, parameters, **rest):
        attributes = {"openinference.span.kind": "TOOL", "tool.name": self.name, "input.value": _as_json(parameters)}
        with _tracer.start_as_current_span("tool", attributes=attributes) as span:
            outcome = await super().execute(instance_id, parameters, **rest)
            span.set_attributes({"output.value": outcome[0].text, "metadata": _as_json(outcome[2])})
        return outcome


class OtelLoop(Loop):
    async def run(self, sampling_params, **kwargs):
        with _tracer.start_as_current_span("rollout", attributes={"openinference.span.kind": "AGENT"}):
            return await super().run(sampling_params, **kwargs)


class Phoenix(_InSqlite):
    """Spans written by hand, with only each turn's new tokens, through the SDK's batch exporter to a Phoenix server."""

    spans_per_turn, spans_per_rollout, database = 2, 1, "phoenix.db"
    polls_to_settle = True
    # Its gRPC listener cannot be bound to loopback, and is not needed.
    SERVE = """
import sys
from unittest.mock import AsyncMock
from phoenix.server.grpc_server import GrpcServer
from phoenix.server.main import main
GrpcServer.__aenter__, GrpcServer.__aexit__, sys.argv = AsyncMock(), AsyncMock(), ["phoenix", "serve"]
main()"""

    def build(self, shape, model):
        global _tracer
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        config = config_for(shape, model, self.directory, OtelRead, OtelLoop)
        self.provider = TracerProvider()
        exporter = OTLPSpanExporter(f"{self._serve()}/v1/traces", timeout=300)
        self.provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=100_000))
        _tracer = self.provider.get_tracer("benchmark")
        return Worker(config, _OtelServer())

    def _serve(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        settings = {"PHOENIX_HOST": "127.0.0.1", "PHOENIX_PORT": str(port), "PHOENIX_WORKING_DIR": str(self.directory)}
        with (self.directory / "server.log").open("w") as log:
            command = [python_of("phoenix"), "-c", self.SERVE]
            self.helper = psutil.Popen(command, env=os.environ | settings, stdout=log, stderr=subprocess.STDOUT)
        while self.helper.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz", timeout=5):
                return f"http://127.0.0.1:{port}"
            time.sleep(0.5)
        raise RuntimeError((self.directory / "server.log").read_text())

    def settle(self, spans):
        self.provider.force_flush(600_000)
        stored, changed_at = -1, time.monotonic()
        while stored < spans and time.monotonic() - changed_at < 30:
            time.sleep(0.5)
            if (now := self.stored_spans()) != stored:
                stored, changed_at = now, time.monotonic()

    def close(self):
        seconds = cpu_seconds(self.helper)
        self.helper.terminate()
        self.helper.wait()
        return seconds


class _FloorServer(Server):
    async def generate(self, request_id, **request):
        output = await super().generate(request_id, **request)
        started = time.thread_time()
        for name in ("generate", "tool"):
            self.tracer.start_span(name).end()
        os.write(self.file, msgspec.msgpack.encode([output.token_ids, output.log_probs, self.rest]))
        self.seconds += time.thread_time() - started
        return output


class Floor(Stock):
    """Two bare spans and one write of a turn's worth of data. Too small to show in a difference, it times itself."""

    def build(self, shape, model):
        config, self.server = config_for(shape, model, self.directory), _FloorServer()
        self.server.tracer, self.server.seconds = TracerProvider().get_tracer("floor"), 0.0
        self.server.rest = list(range(shape.result_tokens)), "x" * 2048
        self.server.file = os.open(self.directory / "floor.bin", os.O_WRONLY | os.O_CREAT)
        return Worker(config, self.server)

    def stored_bytes(self):
        return os.fstat(self.server.file).st_size


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


SYSTEMS = {"stock": Stock, "floor": Floor, "rollscope": Rollscope, "mlflow": Mlflow, "phoenix": Phoenix}
