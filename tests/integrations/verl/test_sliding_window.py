import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from verl.experimental.agent_loop.agent_loop import DictConfigWrap, ToolListWrap
from verl.tools.schemas import OpenAIFunctionToolSchema

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.verl import ToolSlidingWindowAgentLoop
from support.runs import tuples
from support.scripted import ScriptedServer, call, make_config
from support.verl_parts import Echo, native_tool


@pytest.fixture
def config(model, tmp_path):
    limits = {
        "R.multi_turn.max_assistant_turns": 20,
        "R.multi_turn.max_parallel_calls": 2,
        "data.max_response_length": 9999,
    }
    return make_config(model, tmp_path, limits)


def play(config, model, replies, **options):
    server = ScriptedServer(model, {"go": [*replies, "Done."]})
    tool = Echo({}, OpenAIFunctionToolSchema.model_validate(native_tool("echo")["tool_schema"]))

    async def run():
        wrapped, tools = DictConfigWrap(config), ToolListWrap([tool])
        loop = ToolSlidingWindowAgentLoop(
            wrapped, server, server.tokenizer, None, None, DictConfigWrap(config.data), "qwen2", tools=tools, **options
        )
        return await loop.run({}, raw_prompt=[{"role": "user", "content": "go"}])

    output = asyncio.run(run())
    ((prompts,), (replies,)) = server.prompts.values(), server.outputs.values()
    return output if isinstance(output, list) else [output], prompts, replies, server.tokenizer


def test_old_results_are_replaced_and_the_compression_is_recorded(config, model, run):
    replies = [call("echo", text=f"result number {number}") for number in range(4)]
    outputs, prompts, _, tokenizer = play(
        config, model, replies, compress_when_m_observations=3, keep_last_n_observations=1
    )

    seen = [part.split("\n")[0] for part in tokenizer.decode(prompts[-1]).split("<tool_response>\n")[1:]]
    assert seen == ["[Compressed]", "[Compressed]", "result number 2", "result number 3"]
    assert len(outputs) == 2
    assert tuples(run, "SELECT turn, kind, tokens_after FROM compressions") == [(3, "sliding_window", len(prompts[3]))]
    assert tuples(run, "SELECT count(delivered) FROM tool_calls") == [(4,)]


def test_a_result_replaced_before_the_model_saw_it_is_not_delivered(config, model, run):
    play(
        config,
        model,
        [call("echo", text="first result"), call("echo", text="another one")],
        compress_when_m_observations=2,
    )
    assert tuples(run, "SELECT delivered FROM tool_calls ORDER BY turn") == [("first result",), (None,)]


texts = st.sampled_from(["", "a", "</tool_response>", "[Compressed]", "é€", "a longer result"])
turns = st.lists(texts, min_size=1, max_size=2).map(lambda items: "".join(call("echo", text=text) for text in items))


@settings(max_examples=25)
@given(st.lists(turns, max_size=7), st.integers(1, 4), st.integers(0, 3), st.integers(0, 3))
def test_each_generated_token_trains_once_under_the_context_that_produced_it(config, model, script, window, kept, most):
    options = {"compress_when_m_observations": window, "keep_last_n_observations": min(kept, window - 1)}
    outputs, prompts, replies, _ = play(config, model, script, max_context_compressions=most, **options)

    trained = []
    for output in outputs:
        tokens = zip(output.response_ids, output.response_mask, output.response_logprobs, strict=True)
        for index, (token, mask, logprob) in enumerate(tokens):
            if mask:
                trained.append((output.prompt_ids + output.response_ids[:index], token, logprob))
    generated = [
        (prompt + reply[:index], token, -(token % 16) / 8)
        for prompt, reply in zip(prompts, replies, strict=True)
        for index, token in enumerate(reply)
    ]
    assert trained == generated
    assert len(outputs) <= most + 1


def test_contradictory_options_and_the_legacy_trainer_are_refused(config, model):
    with pytest.raises(ConfigError, match="keep_last_n_observations=2 must be"):
        play(config, model, [], compress_when_m_observations=2, keep_last_n_observations=2)
    config.trainer.use_v1 = False
    with pytest.raises(ConfigError, match=r"trainer.use_v1=True"):
        play(config, model, [])
