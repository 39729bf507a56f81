"""A tool loop that slides a window over old tool results."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput
from verl.experimental.agent_loop.tool_agent_loop import AgentState

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.verl.tool_loop import TracedToolAgentLoop
from rollscope.tracer import current_trajectory


@dataclass(frozen=True)
class _Exchange:
    """A reply of the model, and where the results that followed it are in `agent_data.messages`."""

    reply_ids: list[int]
    results: range


class ToolSlidingWindowAgentLoop(TracedToolAgentLoop):
    """When `compress_when_m_observations` results are in the context, all but the last few become a placeholder.

    Each compression closes one training sequence and opens the next, in which the carried-over tokens have mask 0.
    So each generated token trains once, under the context that produced it.
    """

    def __init__(
        self,
        *args: Any,
        compress_when_m_observations: int = 16,
        keep_last_n_observations: int = 0,
        replacing_text: str = "[Compressed]",
        max_context_compressions: int = 4,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if not 0 <= keep_last_n_observations < compress_when_m_observations:
            raise ConfigError(
                f"keep_last_n_observations={keep_last_n_observations} must be at least 0 and below "
                f"compress_when_m_observations={compress_when_m_observations}. Change one in the agent loop config."
            )
        if not self.config.trainer.get("use_v1", False):
            raise ConfigError(
                f"{type(self).__name__} returns several sequences for one rollout, which the legacy trainer cannot "
                "take. Pass trainer.use_v1=True."
            )
        self.compress_when_m_observations = compress_when_m_observations
        self.keep_last_n_observations = keep_last_n_observations
        self.replacing_text = replacing_text
        self.max_context_compressions = max_context_compressions
        self._exchanges: list[_Exchange] = []
        self._intact_results: list[int] = []
        self._closed_sequences: list[AgentLoopOutput] = []

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> Any:
        last = await super().run(sampling_params, **kwargs)
        outputs = [*self._closed_sequences, last]
        for output in outputs:
            output.extra_fields["context_compression_count"] = len(self._closed_sequences)
        return outputs if self._closed_sequences else last

    async def _handle_processing_tools_state(self, agent_data: Any) -> Any:
        until_reply, first_result = self._sequence_so_far(agent_data), len(agent_data.messages)
        state = await super()._handle_processing_tools_state(agent_data)
        results = range(first_result, len(agent_data.messages))
        self._exchanges.append(_Exchange(agent_data.response_ids, results))
        self._intact_results += results
        if (
            state is AgentState.GENERATING
            and len(self._intact_results) >= self.compress_when_m_observations
            and len(self._closed_sequences) < self.max_context_compressions
        ):
            await self._slide(agent_data, until_reply)
        return state

    async def _slide(self, agent_data: Any, until_reply: AgentLoopOutput) -> None:
        replaced = self._intact_results[: len(self._intact_results) - self.keep_last_n_observations]
        messages = list(agent_data.messages)
        for index in replaced:
            messages[index] = {**messages[index], "content": self.replacing_text}
        context = await self._render(until_reply.prompt_ids, messages, agent_data)
        carried = len(context) - len(until_reply.prompt_ids)
        if carried >= self.response_length:  # The placeholders are longer than the results, and leave no room.
            return

        trajectory = current_trajectory()
        with trajectory.compression("sliding_window") if trajectory else nullcontext() as compression:
            if compression:
                before = len(agent_data.prompt_ids)
                compression.compressed(tokens_before=before, tokens_after=len(context), replaced_results=len(replaced))
            removed = {id(image) for index in replaced for image in _images(agent_data.messages[index])}
            if removed:
                agent_data.image_data = [image for image in agent_data.image_data if id(image) not in removed] or None
            agent_data.messages, agent_data.prompt_ids = messages, context
            agent_data.response_mask = [0] * carried
            agent_data.response_logprobs = [0.0] * carried if agent_data.response_logprobs else []
            del self._intact_results[: len(replaced)]
            self._closed_sequences.append(until_reply)

    async def _render(self, prompt_ids: list[int], messages: list[dict[str, Any]], agent_data: Any) -> list[int]:
        """Build the context again from the model's own tokens, so that nothing it wrote is tokenised anew."""
        context = list(prompt_ids)
        for exchange in self._exchanges:
            merged, _, _ = await self.ct_merge_assistant_token(context, exchange.reply_ids, [])
            merged, _, _ = await self.ct_merge_context_msg(
                messages[: exchange.results.start],
                messages[: exchange.results.stop],
                merged.token_ids,
                [],
                tools=agent_data._active_tool_schemas,
            )
            context = merged.token_ids
        return context

    def _sequence_so_far(self, agent_data: Any) -> AgentLoopOutput:
        prompt_length = len(agent_data.prompt_ids) - len(agent_data.response_mask)
        media = {"images": agent_data.image_data, "videos": agent_data.video_data, "audios": agent_data.audio_data}
        return AgentLoopOutput(
            prompt_ids=agent_data.prompt_ids[:prompt_length],
            response_ids=agent_data.prompt_ids[prompt_length:],
            response_mask=agent_data.response_mask,
            response_logprobs=agent_data.response_logprobs or None,
            routed_experts=agent_data.routed_experts,
            multi_modal_data={kind: list(items) for kind, items in media.items() if items},
            mm_processor_kwargs=agent_data.mm_processor_kwargs,
            mm_processor_output=agent_data.mm_processor_output,
            num_turns=agent_data.user_turns + agent_data.assistant_turns + 1,
            metrics=agent_data.metrics,
            extra_fields={
                **agent_data.extra_fields,
                "turn_scores": list(agent_data.turn_scores),
                "tool_rewards": list(agent_data.tool_rewards),
            },
        )


def _images(message: dict[str, Any]) -> list[Any]:
    content = message["content"]
    return [part["image"] for part in content if part["type"] == "image"] if isinstance(content, list) else []
