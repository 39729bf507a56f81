"""Tool loops that rewrite their context as they go. See docs/compression.md."""

import inspect
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput
from verl.experimental.agent_loop.tool_agent_loop import AgentState

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.verl.loops.context_config import take_manager, why_unsupported
from rollscope.integrations.verl.loops.context_managers import ContextState, SlidingWindow, Summarizer, require_count
from rollscope.integrations.verl.loops.context_tokens import Context, ContextBuilder
from rollscope.integrations.verl.loops.tool_loop import TracedToolAgentLoop
from rollscope.tracer import current_trajectory


@dataclass(frozen=True)
class _Checkpoint:
    """The sequence up to the end of the latest reply, where a compression would close it."""

    ids: list[int]
    mask: list[int]
    logprobs: list[float]
    images: list[Any]


class CompressingAgentLoop(TracedToolAgentLoop):
    """verl's tool loop, with a `context_manager` that may rewrite the conversation after each turn.

    Each compression closes one training sequence and opens the next, in which the carried-over tokens have mask 0.
    So each generated token trains once, under the context that produced it.
    """

    manager_class: ClassVar[type | None] = None

    def __init__(self, *args: Any, max_context_compressions: int = 4, **kwargs: Any) -> None:
        require_count("max_context_compressions", max_context_compressions)
        self.max_context_compressions = max_context_compressions
        self.context_manager = take_manager(self.manager_class, kwargs)
        super().__init__(*args, **kwargs)
        if problem := why_unsupported(self.config):
            raise ConfigError(f"{type(self).__name__} {problem}")
        self._closed: list[AgentLoopOutput] = []

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> Any:
        last = await super().run(sampling_params, **kwargs)
        outputs = [*self._closed, last]
        for output in outputs:
            output.multi_modal_data = {kind: items for kind, items in (output.multi_modal_data or {}).items() if items}
            output.extra_fields["context_compression_count"] = len(self._closed)
        return outputs if self._closed else last

    async def _handle_pending_state(self, agent_data: Any, *args: Any, **kwargs: Any) -> Any:
        state = await super()._handle_pending_state(agent_data, *args, **kwargs)
        self._builder = ContextBuilder(self, agent_data)
        return state

    async def _handle_generating_state(self, agent_data: Any, *args: Any, **kwargs: Any) -> Any:
        messages_before = len(agent_data.messages)
        state = await super()._handle_generating_state(agent_data, *args, **kwargs)
        if len(agent_data.messages) == messages_before:  # verl stopped at a limit, without reading the reply.
            return state
        self._builder.add_reply(agent_data.messages[-1], agent_data.response_ids)
        images = list(agent_data.image_data or ())
        self._checkpoint = _Checkpoint(
            agent_data.prompt_ids, agent_data.response_mask, agent_data.response_logprobs, images
        )
        if state is AgentState.TERMINATED and self.context_manager.continues_after_reply:
            return await self._go_on_if_compressed(agent_data)
        return state

    async def _handle_processing_tools_state(self, agent_data: Any) -> Any:
        messages_before = len(agent_data.messages)
        state = await super()._handle_processing_tools_state(agent_data)
        self._builder.add_results(agent_data.messages[messages_before:], agent_data.assistant_turns - 1)
        if state is AgentState.TERMINATED:  # The results do not fit, which a compression can mend.
            return await self._go_on_if_compressed(agent_data)
        await self._compress(agent_data)
        return state

    async def _go_on_if_compressed(self, agent_data: Any) -> Any:
        if not await self._compress(agent_data):
            return AgentState.TERMINATED
        agent_data.user_turns += 1
        return AgentState.GENERATING

    async def _compress(self, agent_data: Any) -> bool:
        if len(self._closed) >= self.max_context_compressions:
            return False
        try:
            state = await self._ask_manager(agent_data)
            context = state and await self._builder.build(state.messages)
        except Exception as error:
            with self._record() as compression:
                if compression:
                    compression.fail(error)
            raise
        # Placeholders can be longer than what they replace, and leave no room to answer.
        if not state or not context or context.carried_tokens >= self.response_length:
            return False

        with self._record() as compression:
            if compression:
                with compression.recorder.losses.guard("a context manager's metadata"):
                    compression.note(**{str(key): value for key, value in state.metadata.items()})
                compression.note(oldest_kept_turn=self._builder.oldest_kept_turn(state.messages))
                compression.compressed(tokens_before=len(agent_data.prompt_ids), tokens_after=len(context.ids))
            self._closed.append(self._close_sequence(agent_data))
            self._open_sequence(agent_data, context)
        return True

    async def _ask_manager(self, agent_data: Any) -> ContextState | None:
        answer = self.context_manager.check_and_compress(
            ContextState(
                messages=self._builder.lend(agent_data.messages),
                prompt_messages=self._builder.prompt_messages,
                token_count=len(agent_data.prompt_ids),
                reply=self.tokenizer.decode(agent_data.response_ids),
                compressions=len(self._closed),
                tokenizer=self.tokenizer,
            )
        )
        match await answer if inspect.isawaitable(answer) else answer:
            case (ContextState() as state, compressed):
                return state if compressed else None
            case other:
                raise TypeError(
                    f"{type(self.context_manager).__name__}.check_and_compress returned a {type(other).__name__}. "
                    "It must return the state, and whether it compressed."
                )

    def _record(self) -> Any:
        trajectory = current_trajectory()
        return trajectory.compression(self.context_manager.kind) if trajectory else nullcontext()

    def _close_sequence(self, agent_data: Any) -> AgentLoopOutput:
        ids, mask = self._checkpoint.ids, self._checkpoint.mask
        media = {"images": self._checkpoint.images, "videos": agent_data.video_data, "audios": agent_data.audio_data}
        return AgentLoopOutput(
            prompt_ids=ids[: len(ids) - len(mask)],
            response_ids=ids[len(ids) - len(mask) :],
            response_mask=mask,
            response_logprobs=self._checkpoint.logprobs or None,
            routed_experts=agent_data.routed_experts,
            multi_modal_data=media,
            mm_processor_kwargs=agent_data.mm_processor_kwargs,
            mm_processor_output=agent_data.mm_processor_output,
            num_turns=agent_data.user_turns + agent_data.assistant_turns + 1,
            metrics=agent_data.metrics,
            extra_fields=agent_data.extra_fields
            | {"turn_scores": list(agent_data.turn_scores), "tool_rewards": list(agent_data.tool_rewards)},
        )

    def _open_sequence(self, agent_data: Any, context: Context) -> None:
        agent_data.messages, agent_data.prompt_ids = context.messages, context.ids
        agent_data.response_mask = [0] * context.carried_tokens
        agent_data.response_logprobs = [0.0] * context.carried_tokens if agent_data.response_logprobs else []
        agent_data.image_data, agent_data.video_data, agent_data.audio_data = context.media
        agent_data.mm_processor_output, agent_data.routed_experts = context.video_payload, None


class SummarizerAgentLoop(CompressingAgentLoop):
    """When the model writes a summary, it goes on from the original prompt and that summary."""

    manager_class = Summarizer


class ToolSlidingWindowAgentLoop(CompressingAgentLoop):
    """When `compress_when_m_observations` results are in the context, all but the last few become a placeholder."""

    manager_class = SlidingWindow
