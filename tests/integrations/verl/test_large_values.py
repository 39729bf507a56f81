"""Long results and MoE routing through verl's real worker."""

import numpy as np
import pytest
from verl.experimental.agent_loop import AgentLoopWorker

from rollscope.integrations.verl import TracedAgentLoopWorker
from support.runs import one, rows, tuples
from support.scripted import ScriptedServer, assert_same_output, call, make_batch, make_config
from support.verl_parts import native_tool

ROUTING = np.random.default_rng(0).integers(0, 128, (2048, 48, 8), dtype=np.uint8)


class MoeServer(ScriptedServer):
    async def generate(self, request_id, *, prompt_ids, **request):
        output = await super().generate(request_id, prompt_ids=prompt_ids, **request)
        output.routed_experts = ROUTING[: len(prompt_ids) + len(output.token_ids)]
        return output


@pytest.mark.parametrize("keeps", [False, True])
async def test_moe_routing_is_kept_whole_only_on_request(model, tmp_path, run, keeps):
    script = {"go": ["Done, at some length: " + "and on " * 40]}
    config = make_config(model, tmp_path, {"rollscope.keep_arrays": keeps})
    expected = await AgentLoopWorker(config, MoeServer(model, script)).generate_sequences(make_batch(script))
    worker = TracedAgentLoopWorker(config, MoeServer(model, script))
    assert_same_output(expected, await worker.generate_sequences(make_batch(script)))

    turn, blobs = one(run, "FROM turns"), dict(tuples(run, "SELECT digest, data FROM blobs"))
    tag, routing = turn["metadata"]["routed_experts"], ROUTING[: turn["prompt_tokens"] + turn["output_tokens"]]
    assert tag == one(run, "FROM segments")["metadata"]["routed_experts"]
    assert tag["shape"] == list(routing.shape)
    if keeps:
        assert b"".join(map(blobs.get, tag["blobs"])) == routing.tobytes()
    else:
        assert (len(tag["digest"]), blobs) == (16, {})


async def test_many_long_results_at_once_lose_nothing(model, tmp_path, run):
    script = {"go": [call("big"), call("big"), "Done."]}
    config = make_config(model, tmp_path, tools=[native_tool("big", "Big")])
    worker = TracedAgentLoopWorker(config, ScriptedServer(model, script))
    await worker.generate_sequences(make_batch(["go"] * 40))
    query = "SELECT status, result_length, count(*), count(DISTINCT result_digest) FROM stored.tool_calls GROUP BY ALL"
    assert tuples(run, query) == [("ok", 2_000_000, 80, 1)]
    assert tuples(run, "SELECT length(text) FROM stored.long_results") == [(2_000_000,)]
    assert rows(run, "FROM losses") == []
