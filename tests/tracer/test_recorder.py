import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import Span
from PIL import Image

from rollscope.tracer import Recorder, RunError, current_tool_call, current_trajectory, raw
from support.runs import byte_tokenizer, eventually, one, record_rollout, rows, tuples

VIEWS = ["trajectories", "turns", "prompts", "tool_calls", "compressions", "rewards", "sequences", "spans", "findings"]


def test_spans_follow_the_genai_conventions(run):
    trajectory = record_rollout(Recorder(run, model="qwen"))
    root, *children = rows(run, "FROM spans ORDER BY started_at")
    assert [span["name"] for span in (root, *children)] == [
        "invoke_agent agent",
        "chat qwen",
        "execute_tool search",
        "chat qwen",
        "reward",
    ]
    assert isinstance(trajectory.span, Span)
    assert root["trace_id"] == trace.format_trace_id(trajectory.span.get_span_context().trace_id)
    assert {(span["trace_id"], span["parent_span_id"]) for span in children} == {(root["trace_id"], root["span_id"])}
    assert children[0]["attributes"] == {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "qwen",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.usage.output_tokens": 2,
    }


def test_otel_settings_meant_for_other_spans_change_nothing(run, monkeypatch):
    for name, value in {
        "SDK_DISABLED": "true",
        "TRACES_SAMPLER": "always_off",
        "ATTRIBUTE_VALUE_LENGTH_LIMIT": "2",
    }.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    with Recorder(run).trajectory("agent"):
        assert trace.get_current_span() is trace.INVALID_SPAN
    assert one(run, "FROM spans")["attributes"]["gen_ai.operation.name"] == "invoke_agent"


def test_a_span_is_visible_from_its_start(recorder, run):
    with recorder.trajectory("agent") as trajectory, trajectory.tool_call("slow", "{}") as call:
        assert (current_trajectory(), current_tool_call()) == (trajectory, call)
        assert tuples(run, "SELECT status, ended_at FROM spans") == [("running", None)] * 2
    assert (current_trajectory(), current_tool_call()) == (None, None)
    assert tuples(run, "SELECT status, ended_at >= started_at FROM spans") == [("ok", True)] * 2


def test_the_views_are_the_same_before_and_after_sealing(recorder, run):
    record_rollout(recorder, extra=np.arange(2))
    with recorder.trajectory("agent") as trajectory:
        for prompt in ([1, 2, 3], [9]):
            trajectory.turn(prompt).end()
    live = {view: rows(run, f"FROM {view} ORDER BY ALL") for view in VIEWS}
    assert all(live.values())

    recorder.close()
    assert list((run / "journal").iterdir()) == []
    assert {view: rows(run, f"FROM {view} ORDER BY ALL") for view in VIEWS} == live
    (turns,) = run.glob("sealed/*/turns.parquet")
    assert pq.read_table(turns)["output_ids"].to_pylist() == [[4, 5], [7], None, None]


def test_a_span_that_outlives_many_segments_is_there_once(run):
    recorder = Recorder(run, segment_bytes=1)
    with recorder.trajectory("slow"):
        for _ in range(4):
            record_rollout(recorder)
            assert tuples(run, "SELECT status FROM trajectories WHERE agent = 'slow'") == [("running",)]
        eventually(lambda: len(list(run.glob("sealed/*"))) >= 3)
    recorder.close()
    assert tuples(run, "SELECT agent, status, count(*) FROM trajectories GROUP BY ALL ORDER BY ALL") == [
        ("agent", "ok", 4),
        ("slow", "ok", 1),
    ]


def test_a_declared_compression_is_not_also_undeclared(recorder, run):
    with recorder.trajectory("agent") as trajectory:
        trajectory.turn([1, 2, 3, 4]).end()
        with trajectory.compression("summary") as compression:
            compression.compressed(tokens_before=9, tokens_after=2, summary="short")
        trajectory.turn([1, 7]).end()
        trajectory.turn([1, 8, 8]).end()
    assert tuples(run, "SELECT turn, kind, tokens_before, tokens_after, metadata FROM compressions ORDER BY turn") == [
        (1, "summary", 9, 2, {"summary": "short"}),
        (2, "undeclared", 2, 3, {"first_differing_token": 1}),
    ]


def test_overlapping_turns_still_rebuild(recorder, run):
    prompts = [[1, 2], [1, 2, 3], [1, 2, 3, 5, 6]]
    with recorder.trajectory("agent") as trajectory:
        first, second = trajectory.turn(prompts[0]), trajectory.turn(prompts[1])
        for turn, output in ((first, [5]), (second, [4])):
            turn.generated(output)
            turn.end()
        trajectory.turn(prompts[2]).end()
    assert [row["prompt_ids"] for row in rows(run, "FROM prompts ORDER BY turn")] == prompts


def test_a_result_that_was_compressed_away_unseen_is_not_delivered(run):
    tokenizer = byte_tokenizer()
    with Recorder(run, tokenizer=tokenizer).trajectory("agent") as trajectory:
        trajectory.turn(tokenizer.encode("A long question").ids).end()
        for result in ("the kept result", "a removed answer"):
            with trajectory.tool_call("search") as call:
                call.returned(result)
                call.will_show(result)
        trajectory.turn(tokenizer.encode("Summary, the kept result, [Compressed]").ids).end()
    assert tuples(run, "SELECT delivered FROM tool_calls ORDER BY position") == [("the kept result",), (None,)]


def test_values_that_fit_no_column_are_kept_and_break_no_query(recorder, run):
    with recorder.trajectory("a\ud800", step=2**70, sample_index="uuid") as trajectory:
        with trajectory.tool_call("t\ud800", "\udfff") as call:
            call.returned("x\ud800", reward={"a": 1})
        with trajectory.reward() as reward:
            reward.scored(np.float32(0.5))
    assert tuples(run, "SELECT agent, step, sample_index, reward FROM trajectories") == [("a\\ud800", None, None, 0.5)]
    call = one(run, "FROM tool_calls")
    assert call["result"] == "x\\ud800"
    assert raw.decode(json.dumps(call["extras"])) == {"reward": {"a": 1}, "result": "x\ud800"}


def test_metadata_is_copied_when_it_is_given(recorder, run):
    state = {"n": 1}
    with recorder.trajectory("agent", state=state):
        state["n"] = 2
    assert one(run, "FROM trajectories")["metadata"] == {"state": {"n": 1}}


def test_a_record_larger_than_the_pipe_arrives_whole(recorder, run):
    with recorder.trajectory("agent") as trajectory, trajectory.tool_call("big") as call:
        call.returned("é" * 5_000_000)
    assert tuples(run, "SELECT length(result) FROM tool_calls") == [(5_000_000,)]


def test_a_second_job_continues_the_run(run):
    for step in (1, 2):
        with Recorder(run, config={"lr": step}) as recorder:
            record_rollout(recorder, step=step)
    assert tuples(run, "SELECT step FROM trajectories ORDER BY step") == [(1,), (2,)]
    assert sorted(path.read_text() for path in run.glob("configs/*")) == ['{"lr":1}', '{"lr":2}']


def test_a_newer_format_is_not_written_to(run):
    run.mkdir(parents=True)
    (run / "run.json").write_text('{"rollscope_format": 99}')
    with pytest.raises(RunError, match="Upgrade rollscope"):
        Recorder(run)
    assert [path.name for path in run.iterdir()] == ["run.json"]


def test_large_images_and_growing_arrays_are_stored_once_and_whole(recorder, run):
    rng = np.random.default_rng(0)
    pixels, experts = rng.bytes(1280 * 720 * 3), rng.integers(0, 128, (4000, 48, 8), dtype=np.uint8)
    trajectories = [recorder.trajectory("agent", image=Image.frombytes("RGB", (1280, 720), pixels)) for _ in range(64)]
    for length in range(1000, 4001, 1000):
        trajectories[0].turn([1], routed_experts=experts[:length]).end()
    for trajectory in trajectories:
        trajectory.end()

    assert tuples(run, "SELECT status, count(*) FROM trajectories GROUP BY ALL") == [("ok", 64)]
    blobs = dict(tuples(run, "SELECT digest, data FROM blobs"))
    image = one(run, "SELECT DISTINCT metadata -> 'image' AS tag FROM trajectories")["tag"]
    array = one(run, "SELECT metadata -> 'routed_experts' AS tag FROM turns WHERE turn = 3")["tag"]
    assert [b"".join(map(blobs.get, tag["blobs"])) for tag in (image, array)] == [pixels, experts.tobytes()]
    assert (
        one(run, "SELECT sum(octet_length(data)) AS size FROM stored.blobs")["size"] < len(pixels) + 1.5 * experts.size
    )


def test_a_tools_returned_metadata_joins_its_notes(recorder, run):
    with recorder.trajectory("agent") as trajectory:
        for metadata in ({"rows": 0}, [1, 2], {1: 2}):
            with trajectory.tool_call("search") as call:
                call.note(shard=3)
                call.returned("found", metadata=metadata)
    assert [metadata for (metadata,) in tuples(run, "SELECT metadata FROM tool_calls ORDER BY position")] == [
        {"shard": 3, "rows": 0},
        {"shard": 3, "returned": [1, 2]},
        {"shard": 3, "returned": {"$dict": [[1, 2]]}},
    ]
