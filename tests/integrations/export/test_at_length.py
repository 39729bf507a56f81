"""Exports at their full size, and into a real Jaeger."""

import shutil
import time

import pytest

from rollscope.demo.job import Job
from rollscope.demo.runner import free_port
from support.exported import invoke, received_spans, record_many, recorded_spans, running, sidecars_of
from support.jaeger import jaeger, needs_jaeger, spans_in
from support.receivers import PROTOCOLS, Answer, Receiver
from support.runs import eventually, tuples
from support.training import train
from support.wandb_files import offline_environment, offline_runs


def with_phases(run):
    """A phase's parent is sent only if it is in the same trace."""
    parent = "IF(parent_span_id IN (SELECT span_id FROM phases), parent_span_id, NULL)"
    phases = tuples(run, f"SELECT trace_id, span_id, {parent}, name, epoch_ns(started_at), status <> 'ok' FROM phases")
    return sorted(recorded_spans(run) + phases)


def assert_jaeger_gets_all_of(run):
    expected = with_phases(run)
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
def test_the_demos_job_is_exported_while_it_trains_and_afterwards(tmp_path, demo_model, monkeypatch):
    for name, value in offline_environment(tmp_path / "w").items():
        monkeypatch.setenv(name, value)
    job = Job(tmp_path / "runs", "exported", demo_model, 2, free_port())
    job.write_inputs()
    with Receiver() as live:
        options = [f"+rollscope.otlp={live.url}", "+rollscope.wandb=offline", "+rollscope.max_size=1GB"]
        train(job, [*options, "trainer.logger=[console,wandb]"])
        eventually(lambda: not sidecars_of(job.run))
    expected = with_phases(job.run)
    assert len(expected) > 100
    assert [span for span in received_spans(live) if "(stuck)" not in span[3]] == expected
    roots = [span["attributes"] for span in live.spans if "rollscope.end_reason" in span["attributes"]]
    assert sum("rollscope.advantage" in root for root in roots) == 2 * 16

    runs = offline_runs(tmp_path / "w")
    verls, ours = runs["exported"], runs["exported-rollscope"]
    assert (verls.info.project, verls.info.run_group) == (ours.info.project, ours.info.run_group)
    assert [row["_step"] for row in verls.history if "critic/score/mean" in row] == [1, 2]
    rewards = [
        (row["rollscope/step"], row["rollscope/reward_mean"]) for row in ours.history if "rollscope/rollouts" in row
    ]
    recorded = tuples(job.run, "SELECT step, avg(reward) FROM trajectories WHERE NOT validate GROUP BY 1 ORDER BY 1")
    assert rewards == [pytest.approx(pair) for pair in recorded]

    for protocol in PROTOCOLS:
        with Receiver(protocol) as receiver:
            invoke("export", "otlp", job.run, *receiver.arguments, "--again")
        assert received_spans(receiver) == expected
    if shutil.which("jaeger-all-in-one"):
        assert_jaeger_gets_all_of(job.run)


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
