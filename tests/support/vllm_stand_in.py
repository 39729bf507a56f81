"""Lets vLLM's real server run with no GPU: only its engine is replaced. Also a module for VERL_USE_EXTERNAL_MODULES."""

import os

import wrapt

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}

REPLY, CACHED_TOKENS = "CALL echo hi", 3
PLUGIN = """
import json

try:
    from vllm.entrypoints.openai.engine.protocol import ExtractedToolCallInformation, FunctionCall, ToolCall
    from vllm.tool_parsers import ToolParser, ToolParserManager
except ImportError:  # vLLM 0.12
    from vllm.entrypoints.openai.protocol import ExtractedToolCallInformation, FunctionCall, ToolCall
    from vllm.entrypoints.openai.tool_parsers import ToolParser, ToolParserManager


@ToolParserManager.register_module("mine")
class Mine(ToolParser):
    def extract_tool_calls(self, model_output, request):
        _, name, text = model_output.split()
        call = ToolCall(function=FunctionCall(name=name, arguments=json.dumps({"text": text})))
        return ExtractedToolCallInformation(tools_called=True, tool_calls=[call], content=None)
"""


class Engine:
    """It gives `REPLY` to every request."""

    errored, io_processor = False, None

    def __init__(self, vllm_config):
        from vllm.v1.engine import async_llm

        self.vllm_config, self.model_config = vllm_config, vllm_config.model_config
        if hasattr(async_llm, "renderer_from_config"):
            self.renderer = async_llm.renderer_from_config(vllm_config)
            self.tokenizer = self.renderer.tokenizer
        else:  # vLLM 0.12
            self.tokenizer = async_llm.init_tokenizer_from_config(self.model_config)
        self.input_processor = async_llm.InputProcessor(vllm_config, getattr(self, "renderer", self.tokenizer))

    async def generate(self, prompt, sampling_params, request_id, **_):
        from vllm.outputs import CompletionOutput, RequestOutput

        completion = CompletionOutput(0, REPLY, self.tokenizer.encode(REPLY), None, None, finish_reason="stop")
        yield RequestOutput(request_id, None, [0], None, [completion], finished=True, num_cached_tokens=CACHED_TOKENS)

    async def get_supported_tasks(self):
        return ("generate",)

    async def get_tokenizer(self):
        return self.tokenizer

    async def _nothing(self, *_, **__):
        pass

    reset_mm_cache = collective_rpc = is_tracing_enabled = do_log_stats = _nothing


@wrapt.when_imported("vllm.platforms")
def _use_the_cpu_platform(platforms):
    """The wheel is built for CUDA, and finds no platform by itself."""
    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cpu.CpuPlatform"


@wrapt.when_imported("verl.workers.rollout.vllm_rollout.vllm_async_server")
def _replace_the_engine(server):
    server.AsyncLLM.from_vllm_config = staticmethod(lambda vllm_config, **_: Engine(vllm_config))
    server.get_resource_name = lambda: "GPU"  # Before 0.9, a machine with no GPU is taken to have NPUs.
