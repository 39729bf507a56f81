"""Turns a rewritten conversation back into tokens."""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollscope.integrations.verl.loops.context_managers import Message


class Media(NamedTuple):
    """Each is None rather than empty, which vLLM and the processors would take for a multimodal request."""

    images: list[Any] | None
    videos: list[Any] | None
    audios: list[Any] | None


@dataclass(frozen=True)
class Context:
    messages: list[Message]
    ids: list[int]
    carried_tokens: int  # those after the prompt, which begin the next response with mask 0
    media: Media
    video_payload: Any = None


class ContextBuilder:
    """Remembers a rollout's prompt and replies as ids, so that what stays in the context is not tokenised anew."""

    def __init__(self, loop: Any, agent_data: Any) -> None:
        self._loop, self._tools = loop, agent_data._active_tool_schemas
        media = Media(
            *(_some(items) for items in (agent_data.image_data, agent_data.video_data, agent_data.audio_data))
        )
        self._prompt = Context(
            list(agent_data.messages), agent_data.prompt_ids, 0, media, agent_data.mm_processor_output
        )
        # By the message's identity, since a parser that strips reasoning makes equal messages of different replies.
        self._replies: dict[int, tuple[Message, list[int]]] = {}
        self._lent: dict[int, tuple[Message, Message]] = {}  # each copy that the manager has, with its original
        self._results: list[tuple[Message, int]] = []  # with the turn that asked for each
        self.prompt_messages = len(agent_data.messages)

    def add_reply(self, message: Message, ids: list[int]) -> None:
        self._replies[id(message)] = message, ids

    def add_results(self, messages: list[Message], turn: int) -> None:
        self._results += [(message, turn) for message in messages]

    def lend(self, messages: list[Message]) -> list[Message]:
        """Copies for a manager to change. The prompt's own messages belong to the dataset's row."""
        self._lent = {id(copy): (copy, message) for message in messages for copy in [_copy(message)]}
        return [copy for copy, _ in self._lent.values()]

    def oldest_kept_turn(self, messages: list[Message]) -> int:
        """From this turn on, every result is still in `messages`."""
        return max((turn + 1 for result, turn in self._results if result not in messages), default=0)

    async def build(self, messages: list[Message]) -> Context:
        replies = self._find_replies(messages)
        stops = [*replies, len(messages)]
        if any(stop == 0 or messages[stop - 1]["role"] == "assistant" for stop in stops):
            raise ValueError(
                "A compressed conversation needs a user's or a tool's message before each of the model's replies, and "
                f"at its end. This one has the roles {[message['role'] for message in messages]}."
            )
        head = await self._build_head(messages[: stops[0]])
        ids = head.ids
        for (index, reply_ids), stop in zip(replies.items(), stops[1:], strict=True):
            merged, *_ = await self._loop.ct_merge_assistant_token(ids, reply_ids, [])
            merged, *_ = await self._loop.ct_merge_context_msg(
                messages[: index + 1], messages[:stop], merged.token_ids, [], tools=self._tools
            )
            ids = merged.token_ids
        images = [*(head.media.images or ()), *(image for later in messages[stops[0] :] for image in _images(later))]
        carried = head.carried_tokens + len(ids) - len(head.ids)
        return Context(messages, list(ids), carried, head.media._replace(images=images or None), head.video_payload)

    def _find_replies(self, messages: list[Message]) -> dict[int, list[int]]:
        """The ids of the messages that are still as the model wrote them, by position."""
        start = self.prompt_messages if messages[: self.prompt_messages] == self._prompt.messages else 0
        found = {}
        for index, message in enumerate(messages[start:], start):
            _, original = self._lent.get(id(message), (None, None))
            candidates = [self._replies[id(original)]] if id(original) in self._replies else self._replies.values()
            if equal := [ids for reply, ids in candidates if reply == message]:
                found[index] = equal[-1]
        self._replies |= {id(messages[index]): (messages[index], ids) for index, ids in found.items()}
        return found

    async def _build_head(self, messages: list[Message]) -> Context:
        """All that comes before the first of the model's own replies."""
        if messages == self._prompt.messages:
            return self._prompt
        found = await self._loop.process_multi_modal_info(messages)
        media, processed = Media(*(_some(found.get(kind)) for kind in Media._fields)), dict[str, Any]()
        # Not through the loop's own method, which would cut the start off whatever exceeds `prompt_length`.
        ids = await asyncio.to_thread(
            self._loop.continuous_token_builder.build_initial_tokens,
            messages,
            tools=self._tools,
            mm_inputs_out=processed,
            **media._asdict(),
        )
        extends_prompt = ids[: len(self._prompt.ids)] == self._prompt.ids
        prompt_tokens = len(self._prompt.ids) if extends_prompt else min(len(ids), self._loop.prompt_length)
        payload = self._loop.build_sglang_video_payload(media.videos, processed)
        return Context(messages, ids, len(ids) - prompt_tokens, media, payload)


def _copy(value: Any) -> Any:
    """Deep, but with the same images."""
    if isinstance(value, dict):
        return {key: _copy(member) for key, member in value.items()}
    return [_copy(member) for member in value] if isinstance(value, list) else value


def _some(items: Any) -> list[Any] | None:
    return list(items) if items else None


def _images(message: Message) -> list[Any]:
    content = message.get("content")
    return [part["image"] for part in content if part["type"] == "image"] if isinstance(content, list) else []
