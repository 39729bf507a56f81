"""uni-agent's gateway reads tool calls with SGLang's or vLLM's parser. This reads Hermes's format in their place."""

import json
import re
import sys
from types import SimpleNamespace

import wrapt

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def _parse(text, *_):
    try:
        calls = [json.loads(body) for body in _CALL.findall(text)]
        parsed = [SimpleNamespace(name=call["name"], arguments=json.dumps(call["arguments"])) for call in calls]
    except (ValueError, KeyError, TypeError):
        return text, []
    return text.partition("<tool_call>")[0], parsed


# When the gateway's server starts. verl loads this module from inside the codec's own import, which is too early.
@wrapt.when_imported("uvicorn.lifespan.on")
def _install(_):
    if codec := sys.modules.get("uni_agent.gateway.session.codec"):
        codec._extract_tool_calls_with_sglang_or_vllm = _parse
