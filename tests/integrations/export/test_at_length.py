"""Exports at their full size, and into a real Jaeger."""

import time

import pytest

from support.exported import invoke, received_spans, record_many, recorded_spans, running
from support.jaeger import jaeger, needs_jaeger, spans_in
from support.receivers import PROTOCOLS, Answer, Receiver
from support.runs import eventually, rollscope


def assert_jaeger_gets_all_of(run):
    expected = recorded_spans(run)
    traces = {span[0] for span in expected}
    with jaeger() as (relay, get):
        assert invoke("export", "otlp", run, *relay.arguments, "--again").exit_code == 0
        eventually(lambda: len(spans_in(get, traces)) >= len(expected))
        assert spans_in(get, traces) == expected


@needs_jaeger
def test_jaeger_shows_failed_lost_and_hung_calls(run, rollouts, recorder):
    assert_jaeger_gets_all_of(run)
    with jaeger() as (relay, get), recorder.trajectory("agent", step=3) as hung, hung.tool_call("search"):
        recorder.flush()
        invoke("export", "otlp", run, *relay.arguments, "--after", "0")
        search = 'traces?service=project/experiment&tags={"error.type":"stuck"}'
        (trace,) = eventually(lambda: get(search)["data"])
        assert [span[3:][::2] for span in spans_in(get, [trace["traceID"]])] == [("execute_tool search (stuck)", True)]


@pytest.mark.long
@needs_jaeger
def test_the_demos_run_arrives_whole(tmp_path):
    demo = rollscope("demo", "--dir", tmp_path, "--steps", "2", "--no-ui")
    assert demo.returncode == 0, demo.stdout + demo.stderr
    expected = recorded_spans(tmp_path)
    assert len(expected) > 100
    for protocol in PROTOCOLS:
        with Receiver(protocol) as receiver:
            invoke("export", "otlp", tmp_path, *receiver.arguments)
        assert received_spans(receiver) == expected
    assert_jaeger_gets_all_of(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_slow_busy_and_absent_receiver_gets_every_span(run, protocol):
    def struggle(number, headers):
        time.sleep(0.05)
        return {0: Answer(429, headers={"Retry-After": "1"}), 7: Answer(503)}.get(number % 20)

    record_many(run, 100_000)
    arrived = []
    receiver = Receiver(protocol, script=struggle, keep=lambda spans: arrived.extend(s["span_id"] for s in spans))
    with receiver, running("export", "otlp", run, *receiver.arguments) as export:
        eventually(lambda: len(arrived) > 30_000, patience=300)
        receiver.stop()
        time.sleep(60)
        assert len(arrived) < 100_000
        receiver.start()
        output = export.stdout.read()
        assert export.wait() == 0, output
    assert "Sent 100,000 spans" in output
    assert len(set(arrived)) == 100_000
    assert set(arrived) == {span[1] for span in recorded_spans(run)}
    assert len(arrived) - 100_000 <= 512  # The answer to one request can go down with the receiver.
