"""The traced worker against stock verl, with a scripted model."""

import asyncio
import random

import pytest
from verl.experimental.agent_loop import AgentLoopWorker
from verl.protocol import pad_dataproto_to_divisor

import support
from rollscope.integrations.errors import ConfigError
from rollscope.integrations.verl import TracedAgentLoopWorker, versions
from rollscope.queries import Store, load_replay, stuck_calls
from rollscope.tracer import raw
from support.any_verl import make_worker, stock_worker, traced_worker
from support.runs import everything_stored, one, rows, soon, tuples
from support.scripted import ScriptedServer, assert_same_output, call, make_batch, make_config, reward_handles
from support.verl_parts import loop_entry, native_tool

TOOLS = [
    native_tool("echo"),
    native_tool("shout", "Shouting"),
    native_tool("sandbox", "FailsToCreate"),
    native_tool("leaky", "FailsToRelease"),
    native_tool("flaky", "FailsOnce"),
]
LONG = "head " + "x" * 400 + " tail"
CUT = LONG[:128] + "...(truncated)..." + LONG[-128:]
BROKEN = '<tool_call>{"name": "echo", "arguments": {"text": </tool_call>'
HI = call("echo", text="hi")

# For each prompt: the model's replies, the end reason, and each call's (turn, tool, status, result, delivered).
# A `delivered` that ends in "..." is a prefix.
CASES = {
    "fine": ([HI, "Done."], "answered", [(0, "echo", "ok", "hi", "hi")]),
    "no call": (["Done."], "answered", []),
    "empty result": ([call("echo"), "Done."], "answered", [(0, "echo", "ok", "", "")]),
    "subclassed tool": ([call("shout", text="hi"), "Done."], "answered", [(0, "shout", "ok", "HI", "HI")]),
    "function": (
        [call("divide", a=1, b=2), "Done."],
        "answered",
        [(0, "divide", "ok", '{"quotient": 0.5}', '{"quotient": 0.5}')],
    ),
    "function raises": (
        [call("divide", a=1, b=0), "Done."],
        "answered",
        [(0, "divide", "error", None, "Error executing tool 'divide': division by zero")],
    ),
    "raises": (
        [call("echo", boom="ouch"), "Done."],
        "answered",
        [(0, "echo", "error", None, "Error executing tool 'echo': ouch")],
    ),
    "times out": ([call("echo", timeout=1), "Done."], "answered", [(0, "echo", "timeout", None, "Error executing...")]),
    "create raises": ([call("sandbox"), "Done."], "answered", [(0, "sandbox", "error", None, "Error executing...")]),
    "wrong shape": ([call("echo", bare=1), "Done."], "answered", [(0, "echo", "error", None, "Error executing...")]),
    "unknown": ([call("nope"), "Done."], "answered", [(0, "nope", "unknown_tool", None, "Unknown function...")]),
    "bad json": ([BROKEN], "malformed_tool_call", [(0, "echo", "malformed", None, None)]),
    "no name": (
        ['<tool_call>{"arguments": {}}</tool_call>'],
        "malformed_tool_call",
        [(0, None, "malformed", None, None)],
    ),
    "unclosed": (['<tool_call>{"name": "echo"'], "malformed_tool_call", [(0, "echo", "malformed", None, None)]),
    "bad then good": (
        [BROKEN + HI, "Done."],
        "answered",
        [(0, "echo", "malformed", None, None), (0, "echo", "ok", "hi", "hi")],
    ),
    "two calls": (
        [HI + call("shout", text="b"), "Done."],
        "answered",
        [(0, "echo", "ok", "hi", "hi"), (0, "shout", "dropped", None, None)],
    ),
    "last turn": (
        [HI],
        "max_turns",
        [(0, "echo", "ok", "hi", "hi"), (1, "echo", "ok", "hi", "hi"), (2, "echo", "dropped", None, None)],
    ),
    "answers on the last turn": (
        [HI, HI, "Done."],
        "answered",
        [(0, "echo", "ok", "hi", "hi"), (1, "echo", "ok", "hi", "hi")],
    ),
    "cut": ([call("echo", text=LONG), "Done."], "answered", [(0, "echo", "ok", LONG, CUT)]),
    "result does not fit": (
        ["z" * 550 + call("echo", text="y" * 250)],
        "response_length",
        [(0, "echo", "ok", "y" * 250, None)],
    ),
    "reply does not fit": (["z" * 1024 + HI], "response_length", [(0, "echo", "dropped", None, None)]),
}
if not versions.HAS_FUNCTION_TOOLS:  # verl 0.7, which also has one text for every failure
    del CASES["function"], CASES["function raises"]
    for _, _, calls in CASES.values():
        for index, (*rest, delivered) in enumerate(calls):
            if delivered and delivered.startswith(("Error", "Unknown")):
                calls[index] = (*rest, "Error when executing tool...")
SCRIPT = {f"case {name}.": replies for name, (replies, _, _) in CASES.items()}


@pytest.fixture
def config(model, tmp_path):
    functions = {"R.multi_turn.function_tool_path": f"{support.__path__[0]}/function_tools.py"}
    return make_config(model, tmp_path, functions if versions.HAS_FUNCTION_TOOLS else None, tools=TOOLS)


async def score(data):
    return float(data.batch["attention_mask"][0, data.batch["prompts"].shape[1] :].sum()), {"style": "terse"}


async def test_output_equals_stock_verls_and_the_global_generator_is_untouched(config, model):
    outputs, draws = [], []
    for worker_class in (AgentLoopWorker, TracedAgentLoopWorker):
        worker, batch = (
            make_worker(worker_class, config, ScriptedServer(model, SCRIPT), reward_handles(score)),
            make_batch(SCRIPT),
        )
        random.seed(0)
        outputs.append(await worker.generate_sequences(batch))
        draws.append((random.random(), sorted(batch.non_tensor_batch)))
    assert_same_output(*outputs)
    assert draws[0] == draws[1]


async def test_columns_that_pass_through_without_a_scorer_equal_stock_verls(config, model):
    workers = [
        make_worker(kind, config, ScriptedServer(model, SCRIPT)) for kind in (AgentLoopWorker, TracedAgentLoopWorker)
    ]
    assert_same_output(*[await worker.generate_sequences(make_batch(["case fine."], uid=["a"])) for worker in workers])


async def test_every_call_that_the_model_wrote_has_its_status(config, model, run):
    await traced_worker(config, ScriptedServer(model, SCRIPT)).generate_sequences(make_batch(SCRIPT))

    ends = tuples(run, "SELECT status, end_reason FROM trajectories ORDER BY sample_index")
    assert dict(zip(CASES, ends, strict=True)) == {name: ("ok", end) for name, (_, end, _) in CASES.items()}
    recorded = tuples(
        run,
        """SELECT sample_index, turn, tool, c.status, result, delivered
           FROM tool_calls c JOIN trajectories USING (trajectory_id) ORDER BY turn, position""",
    )
    for index, (name, (_, _, expected)) in enumerate(CASES.items()):
        calls = [row[1:] for row in recorded if row[0] == index]
        assert [row[:-1] for row in calls] == [row[:-1] for row in expected], name
        for (*_, delivered), (*_, wanted) in zip(calls, expected, strict=True):
            assert delivered == wanted or (wanted.endswith("...") and delivered.startswith(wanted[:-3])), name


async def test_errors_keep_their_cause(config, model, run):
    prompts = ["case raises.", "case bad json.", "case two calls.", "case last turn."]
    await traced_worker(config, ScriptedServer(model, SCRIPT)).generate_sequences(make_batch(prompts))

    raised, malformed, extra, last = rows(
        run,
        """SELECT c.* FROM tool_calls c JOIN trajectories USING (trajectory_id)
           WHERE c.status <> 'ok' ORDER BY sample_index""",
    )
    assert raised["error"] == "RuntimeError: ouch"
    assert "KeyError: 'the first cause'" in raised["traceback"]
    assert "verl_parts.py" in raised["traceback"]
    assert malformed["error"].startswith("Invalid JSON")
    assert malformed["arguments"] == '{"name": "echo", "arguments": {"text": '
    assert "max_parallel_calls=1" in extra["error"]
    assert "max_assistant_turns" in last["error"]


async def test_prompts_rebuilt_from_deltas_are_what_the_server_was_sent(config, model, run):
    server = ScriptedServer(model, SCRIPT)
    await traced_worker(config, server).generate_sequences(make_batch(SCRIPT))

    turns = rows(run, "FROM turns JOIN prompts USING (trajectory_id, turn)")
    assert len(turns) == sum(map(len, server.prompts.values()))
    store = Store(run)
    for turn in turns:
        request, number = turn["metadata"]["request"]["request_id"], turn["turn"]
        replay = load_replay(store, turn["trajectory_id"])
        assert turn["prompt_ids"] == replay.prompt_ids(replay.turns[number]) == server.prompts[request][number]
        assert turn["output_ids"] == server.outputs[request][number]
        assert turn["logprobs"] == [-(token % 16) / 8 for token in turn["output_ids"]]
        assert bool(turn["shared_tokens"]) == bool(number)
    assert rows(run, "FROM compressions") == []


async def test_a_rollout_keeps_its_identity_metadata_tokens_and_reward(config, model, run):
    worker = traced_worker(config, ScriptedServer(model, SCRIPT), reward_handles(score))
    batch = make_batch(["case fine."], step=4, validate=True, uid=["u"], index=[9], extra_info=[{"any key": [1]}])
    output = await worker.generate_sequences(batch)

    trajectory = one(run, "FROM trajectories")
    identity = [trajectory[key] for key in ("run", "step", "validate", "group_id", "sample_index", "agent")]
    assert identity == ["project/experiment", 4, True, "u", 9, "tool_agent"]
    assert trajectory["reward"] == output.batch["rm_scores"].sum() > 0
    assert trajectory["metadata"]["dataset"]["extra_info"] == {"any key": [1]}
    assert trajectory["metadata"]["reward_extra_info"] == {"style": "terse"}
    assert trajectory["metadata"]["extra_fields"]["tool_rewards"] == [0.25]

    turn = one(run, "FROM turns WHERE turn = 0")["metadata"]
    assert (turn["stop_reason"], turn["extra_fields"]) == ("completed", {"global_steps": 7})
    assert turn["sampling_params"]["temperature"] == 0
    tool = one(run, "SELECT reward, metadata::TEXT AS text FROM tool_calls")
    assert (tool["reward"], repr(raw.decode(tool["text"]))) == (
        0.25,
        r"{'latency': 0.5, 'raw': b'\x00', 'nested': {'nan': nan}}",
    )

    sequence = one(run, "FROM sequences")
    length = len(sequence["response_ids"])
    assert length == trajectory["reward"]
    assert sequence["response_ids"] == output.batch["responses"][0, :length].tolist()
    assert sequence["response_mask"] == output.batch["response_mask"][0, :length].tolist()
    kinds = tuples(run, "SELECT kind, parent_span_id IS NULL FROM spans ORDER BY started_at")
    assert kinds == [("trajectory", True), ("generate", False), ("tool", False), ("generate", False), ("reward", False)]


async def test_rollouts_of_a_prompt_share_a_group_and_differ_in_number(config, model, run):
    batch = make_batch(["case fine."] * 4, uid=["a", "a", "b", "b"], index=[0] * 4)
    await traced_worker(config, ScriptedServer(model, SCRIPT)).generate_sequences(batch)
    assert tuples(run, "SELECT group_id, rollout_n FROM trajectories ORDER BY ALL") == [
        ("a", 0),
        ("a", 1),
        ("b", 0),
        ("b", 1),
    ]


async def test_the_legacy_trainers_validation_padding_is_marked(config, model, run):
    batch, _ = pad_dataproto_to_divisor(make_batch(["case fine."] * 3, validate=True, uid=list("abc")), 8)
    await traced_worker(config, ScriptedServer(model, SCRIPT)).generate_sequences(batch)
    assert tuples(run, "SELECT group_id FROM trajectories WHERE NOT padding ORDER BY 1") == [("a",), ("b",), ("c",)]


async def test_parallel_calls_keep_their_own_results(config, model, run):
    config.actor_rollout_ref.rollout.multi_turn.max_parallel_calls = 2
    script = {"go": [call("echo", text="slow", sleep=0.05) + call("echo", boom="x") + HI, "Done."]}
    await traced_worker(config, ScriptedServer(model, script)).generate_sequences(make_batch(script))
    assert tuples(run, "SELECT status, result FROM tool_calls ORDER BY position") == [
        ("ok", "slow"),
        ("error", None),
        ("dropped", None),
    ]


async def test_single_turn_agent(config, model, run):
    script = {"short": ["Done."], "long": ["z" * 2000]}
    batch = make_batch(script, agent_name=["single_turn_agent"] * 2)
    await traced_worker(config, ScriptedServer(model, script)).generate_sequences(batch)
    assert tuples(run, "SELECT end_reason FROM trajectories ORDER BY sample_index") == [
        ("answered",),
        ("response_length",),
    ]


@pytest.mark.parametrize(
    ("replies", "failed_span", "error"),
    [([call("leaky")], "tool", "cannot release"), ([HI, ConnectionError("engine died")], "generate", "engine died")],
)
async def test_an_exception_reaches_verl_unchanged_and_is_recorded(config, model, run, replies, failed_span, error):
    with pytest.raises(ConnectionError, match=error):
        await traced_worker(config, ScriptedServer(model, {"go": replies})).generate_sequences(make_batch(["go"]))
    assert tuples(run, "SELECT status, end_reason FROM trajectories") == [("error", "error")]
    failures = tuples(run, "SELECT kind, error FROM spans WHERE status = 'error' ORDER BY started_at")
    assert failures == [("trajectory", f"ConnectionError: {error}"), (failed_span, f"ConnectionError: {error}")]


async def test_a_hanging_call_is_visible_while_it_hangs_and_then_cancelled(config, model, run):
    worker = traced_worker(config, ScriptedServer(model, {"go": [call("echo", sleep=3600)]}))
    rollout, store = asyncio.create_task(worker.generate_sequences(make_batch(["go"]))), Store(run)

    (stuck,) = await soon(lambda: store.refresh() or [call for call in stuck_calls(store, after=0.5) if call.stack])
    assert (stuck.kind, stuck.name, stuck.arguments, stuck.cause) == ("tool", "echo", '{"sleep": 3600}', "waiting")
    assert "verl_parts.py" in stuck.stack[-2]
    assert stuck.stack[-1].endswith("in sleep")

    rollout.cancel()
    await asyncio.wait([rollout])
    assert tuples(run, "SELECT status, end_reason FROM trajectories") == [("cancelled", "cancelled")]
    assert tuples(run, "SELECT status FROM tool_calls") == [("cancelled",)]


async def test_a_subclass_that_retries_gives_one_row(model, tmp_path, run):
    loops = [loop_entry("retrying", "RetryingLoop")]
    config = make_config(model, tmp_path, {"R.agent.default_agent_loop": "retrying"}, tools=TOOLS, loops=loops)
    script = {"go": [call("flaky", text="hi"), "Done."]}
    await traced_worker(config, ScriptedServer(model, script)).generate_sequences(make_batch(script))

    row = one(run, "FROM tool_calls")
    assert (row["status"], row["error"], row["delivered"]) == ("ok", None, "hi")
    assert [event["attributes"]["message"] for event in row["events"]] == ["ConnectionError: flaky"]


@pytest.mark.parametrize(
    ("options", "delivered", "compressions"),
    [
        ({}, "a result that is rather long", []),
        ({"cut": 16}, "a result that is", []),
        ({"forgets": True}, "a result that is rather long", [(1, "undeclared")]),
    ],
)
async def test_a_handmade_loop_with_its_own_tool(model, tmp_path, run, options, delivered, compressions):
    loops = [loop_entry("handmade", "HandmadeLoop", **options)]
    config = make_config(model, tmp_path, {"R.agent.default_agent_loop": "handmade"}, loops=loops)
    script = {"go": ['RUN {"text": "a result that is rather long"}', "Done."]}
    await traced_worker(config, ScriptedServer(model, script)).generate_sequences(make_batch(script))

    assert tuples(run, "SELECT tool, status, delivered, metadata FROM tool_calls") == [
        ("late", "ok", delivered, {"late": True})
    ]
    assert tuples(run, "SELECT turn, kind FROM compressions") == compressions
    assert tuples(run, "SELECT agent, end_reason FROM trajectories") == [("handmade", "unknown")]


@pytest.mark.parametrize("worker_class", [AgentLoopWorker, TracedAgentLoopWorker])
@pytest.mark.parametrize("target", ["rollscope.integrations.verl.TracedToolAgentLoop", "OwnTracedLoop"])
async def test_the_traced_loop_records_once_with_or_without_the_traced_worker(
    model, tmp_path, run, worker_class, target
):
    loops = [loop_entry("traced", target)]
    config = make_config(model, tmp_path, {"R.agent.default_agent_loop": "traced"}, tools=TOOLS, loops=loops)
    batch = make_batch(["case two calls."] * 2, uid=["u"] * 2)
    await make_worker(worker_class, config, ScriptedServer(model, SCRIPT)).generate_sequences(batch)

    reward = 0.75 if target == "OwnTracedLoop" else None
    assert tuples(run, "SELECT group_id, end_reason, reward FROM trajectories") == [("u", "answered", reward)] * 2
    assert tuples(run, "SELECT status, count(*) FROM tool_calls GROUP BY ALL ORDER BY ALL") == [
        ("dropped", 2),
        ("ok", 2),
    ]
    assert tuples(run, "SELECT (SELECT count(*) FROM turns), (SELECT count(*) FROM writers)") == [(4, 1)]


async def test_a_stock_worker_beside_a_traced_one_records_nothing(config, model, run):
    server = ScriptedServer(model, SCRIPT)
    traced_worker(config, server)
    await stock_worker(config, server).generate_sequences(make_batch(["case fine."]))
    assert rows(run, "FROM spans") == []


async def test_a_bug_in_the_recorder_is_counted_and_training_does_not_notice(config, model, run, monkeypatch, caplog):
    expected = await stock_worker(config, ScriptedServer(model, SCRIPT)).generate_sequences(make_batch(SCRIPT))
    monkeypatch.delenv("ROLLSCOPE_STRICT")
    caplog.handler.setLevel(0)  # An earlier test may have imported vLLM, which raises it.
    worker = traced_worker(config, ScriptedServer(model, SCRIPT))
    monkeypatch.setattr(raw, "dump", lambda *_: 1 / 0)

    assert_same_output(expected, await worker.generate_sequences(make_batch(SCRIPT)))
    assert dict(tuples(run, "SELECT reason, count FROM losses"))["failed to record a trajectory"] == len(SCRIPT)
    assert caplog.text.count("failed to record a trajectory") == 1


async def test_configured_credentials_stay_out_of_the_run(model, tmp_path, run, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "from-the-environment")
    overrides = {"reward.judge": {"api_key": "from-the-config", "url": "https://me:from-a-url@judge.test/v1"}}
    config = make_config(model, tmp_path, overrides, tools=[native_tool("echo", token="from-a-tool-config")])
    secrets = ["from-the-environment", "from-the-config", "from-a-url", "from-a-tool-config"]
    script = {"go": [call("echo", boom=" ".join(secrets)), "Done."]}
    await traced_worker(config, ScriptedServer(model, script)).generate_sequences(make_batch(script))

    stored = everything_stored(run)
    assert "judge.test" in stored
    assert [secret for secret in secrets if secret in stored] == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rollscope.dri": "x"}, r"\+rollscope.dri is not an option. Did you mean \+rollscope.dir\?"),
        ({"rollscope.stuck_after": "soon"}, r"\+rollscope.stuck_after=soon must be a number"),
        ({"rollscope.dir": "/dev/null/runs"}, r"Cannot write to /dev/null/runs/project/experiment.*\+rollscope.dir="),
        ({"rollscope": True}, r"sets no option"),
    ],
)
def test_bad_options_stop_the_worker_with_the_fix(model, tmp_path, overrides, message):
    with pytest.raises(ConfigError, match=message):
        traced_worker(make_config(model, tmp_path, overrides), ScriptedServer(model, {}))


def test_names_cannot_lead_out_of_the_directory(model, tmp_path):
    config = make_config(model, tmp_path, {"trainer.project_name": "..", "trainer.experiment_name": "Qwen/Qwen3"})
    assert traced_worker(config, ScriptedServer(model, {})).recorder.directory == tmp_path / "runs/_./Qwen_Qwen3"
