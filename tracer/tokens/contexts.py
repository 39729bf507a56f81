"""Places each turn in its rollout's tree: which context it belongs to, and which turn its prompt is stored against.

The ids decide wherever they can. A prompt that extends a context's latest turn continues that context. One that repeats
or extends an earlier turn is a retry or a branch, and starts a context. Any other prompt either rewrites a context or
starts one, and there the request id and what is left of the conversation decide. docs/own-loop.md has the rules.
"""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

from rollscope.tracer.format.records import TurnRow
from rollscope.tracer.tokens.deltas import BOUNDARY_TOKENS, WIDTH, ContextWindow, match_turns, pack

# The most that a chat template adds to ask for a reply.
HEADER_TOKENS = 8
# So many tokens in a row are taken for a quotation. Fewer than the minimum would match by chance.
QUOTE_TOKENS, MIN_QUOTE_TOKENS = 8, 3
# A prompt is searched for the replies of this many contexts, of the hundreds that a tree search may have.
MAX_CANDIDATES = 8


@dataclass(eq=False)
class Context:
    number: int
    name: str | None
    opening: TurnRow  # the conversation's first turn, which for a branch is in another context
    head: TurnRow  # the latest turn
    window: ContextWindow | None = None
    request_id: str | None = None
    temperature: float | None = None
    keeps_request_id: bool | None = None  # from one turn to the next, or None before the second


class Request(NamedTuple):
    """What is known of a prompt apart from its ids."""

    name: str | None = None
    request_id: str | None = None
    temperature: float | None = None
    compressed: Context | None = None  # the context whose compression the loop has declared
    caller: Context | None = None  # the context inside whose tool call the request is made
    answered: Context | None = None  # the task's own context, if it has tool results that no prompt has shown yet


class Placement(NamedTuple):
    context: Context | None  # None for a new one
    parent: TurnRow | None
    is_rewrite: bool = False
    reply_end: int | None = 0  # where in the new ids the parent's reply ends, or None if it is not there


class ContextTree:
    def __init__(self) -> None:
        self.turns: list[TurnRow] = []
        self.contexts: list[Context] = []
        self.named: dict[str, Context] = {}
        self.by_request_id: dict[str | None, Context] = {}

    def add(self, row: TurnRow, prompt: list[int], request: Request) -> Placement:
        """Fill in the row's number, context, parent and ids."""
        context = self._likely_context(request)
        if context and context.window and not _is_running(context.head):
            window, new_ids = context.window, context.window.advance(prompt)
        else:
            window, new_ids = None, None
        if context and window and new_ids is not None:
            placement, context.window = Placement(context, context.head), None
            row.shared_tokens, row.new_prompt_ids = len(prompt) - len(new_ids), pack("i", new_ids)
        else:
            ids, window = pack("i", prompt) or b"", ContextWindow(prompt)
            matched = match_turns(ids, self.turns)
            placement = _Search(self, ids, matched, request).place()
            row.shared_tokens = matched[placement.parent.turn] if placement.parent else 0
            row.new_prompt_ids = ids[row.shared_tokens * WIDTH :]

        parent, row.turn, row.prompt_tokens = placement.parent, len(self.turns), len(prompt)
        row.turns_back = row.turn - parent.turn if parent else 0
        if parent and (earlier := self.contexts[parent.context]).head is parent:
            earlier.window = None  # A later prompt that extends it may extend this branch too.
        self._enter(row, placement, request).window = window
        return placement

    def parent_of(self, turn: TurnRow) -> TurnRow | None:
        return self.turns[turn.turn - turn.turns_back] if turn.turns_back else None

    def _likely_context(self, request: Request) -> Context | None:
        if request.name is not None:
            return self.named.get(request.name)
        context = request.compressed or self.by_request_id.get(request.request_id)
        if context is None and self.turns:
            context = self.contexts[self.turns[-1].context]
        return None if context is None or _forks(context, request) else context

    def _enter(self, row: TurnRow, placement: Placement, request: Request) -> Context:
        if (context := placement.context) is None:
            opening = self.contexts[placement.parent.context].opening if placement.parent else row
            context = Context(len(self.contexts), request.name, opening, row)
            self.contexts.append(context)
            if request.name is not None:
                self.named[request.name] = context
        else:
            context.keeps_request_id = context.request_id == request.request_id
        context.head, context.request_id, context.temperature = row, request.request_id, request.temperature
        self.by_request_id[request.request_id] = context
        row.context, row.context_name = context.number, context.name
        self.turns.append(row)
        return context


class _Search:
    """Places a prompt that does not simply extend the context from which it was expected."""

    def __init__(self, tree: ContextTree, ids: bytes, matched: list[int], request: Request) -> None:
        self._tree, self._ids, self._matched, self._request = tree, ids, matched, request
        self._length = len(ids) // WIDTH

    def place(self) -> Placement:
        tree, request = self._tree, self._request
        if request.compressed is not None:
            return self._after_head(request.compressed)
        if request.name is None:
            return self._place_among(tree.turns, tree.contexts)
        if (context := tree.named.get(request.name)) is None:
            return Placement(None, self._place_among(tree.turns, []).parent)
        found = self._place_among([turn for turn in tree.turns if turn.context == context.number], [context])
        if found.parent is None and not _is_running(context.head) and not self._repeats(context.opening):
            return self._after_head(context)
        return found._replace(context=context)

    def _place_among(self, turns: list[TurnRow], contexts: list[Context]) -> Placement:
        continued = (turn for turn in turns if self._extends(turn) and not self._repeats(turn))
        extended = max(continued, key=self._closeness, default=None)
        if extended and (context := self._tree.contexts[extended.context]).head is extended:
            return Placement(None if _forks(context, self._request) else context, extended)
        if repeated := next(filter(self._repeats, reversed(turns)), None):
            return Placement(None, self._tree.parent_of(repeated), reply_end=None)
        # Twins share their ids, so the turn that was extended need not be the head's own ancestor.
        floor = self._matched[extended.turn] if extended else 0
        for context in self._candidates(contexts):
            if self._matched[context.head.turn] >= floor and self._rewrites(context, extended is not None):
                return self._after_head(context)
        return Placement(None, extended)

    def _candidates(self, contexts: list[Context]) -> list[Context]:
        """Those that the prompt shares most with, and the latest that has its request id."""
        closest = heapq.nlargest(MAX_CANDIDATES, contexts, key=lambda context: self._closeness(context.head))
        same = self._tree.by_request_id.get(self._request.request_id)
        return [*closest, same] if same in contexts and same not in closest else closest

    def _closeness(self, turn: TurnRow) -> tuple[int, bool, bool, int]:
        context = self._tree.contexts[turn.context]
        return self._matched[turn.turn], context.request_id == self._request.request_id, context.head is turn, turn.turn

    def _repeats(self, turn: TurnRow) -> bool:
        """Asking again after a request that gave nothing is no retry: there is no reply to leave behind."""
        is_answered = bool(turn.output_tokens) or _is_running(turn)
        return is_answered and turn.prompt_tokens == self._length <= self._matched[turn.turn]

    def _extends(self, turn: TurnRow) -> bool:
        needed = (turn.prompt_tokens or 0) + max(0, (turn.output_tokens or 0) - BOUNDARY_TOKENS)
        return self._matched[turn.turn] >= needed and not _is_running(turn)

    def _after_head(self, context: Context) -> Placement:
        if self._extends(context.head):
            return Placement(context, context.head)
        return Placement(context, context.head, True, self._reply_end(context.head))

    def _rewrites(self, context: Context, could_be_branch: bool) -> bool:
        head, request = context.head, self._request
        if _is_running(head) or context is request.caller:
            return False
        has_same_id, is_sampled_alike = context.request_id == request.request_id, _samples_alike(context, request)
        changes_id, keeps_opening = context.keeps_request_id is False, self._keeps_prompt(context.opening)
        if is_sampled_alike:
            if self._shortened_reply_end(head) is not None:
                return True
            # A critic may be shown the whole conversation too, but under an id and an opening of its own.
            if (has_same_id or changes_id or keeps_opening) and self._moved_reply_end(head) is not None:
                return True
            new_ids = self._ids[self._matched[head.turn] * WIDTH :]
            if (has_same_id or (changes_id and keeps_opening)) and quotes_reply(new_ids, head):
                return True
        if could_be_branch:
            return has_same_id and self._matched[head.turn] >= (head.prompt_tokens or 0)
        return has_same_id and ((is_sampled_alike and context is request.answered) or self._keeps_task(context.opening))

    def _keeps_task(self, opening: TurnRow) -> bool:
        """A prompt of the opening's length that differs from it is its sibling, such as the next sub-agent's."""
        kept, length = self._matched[opening.turn], opening.prompt_tokens or 0
        if kept >= length or length <= HEADER_TOKENS:
            return True
        return 2 * kept >= length and abs(self._length - length) > BOUNDARY_TOKENS

    def _keeps_prompt(self, turn: TurnRow) -> bool:
        """All of its messages, that is. A template may write the header of a past reply in another way."""
        lost = (turn.prompt_tokens or 0) - self._matched[turn.turn]
        if lost <= 0:
            return True
        closing = (turn.output_ids or b"")[-WIDTH:]
        return lost <= HEADER_TOKENS and closing not in (turn.new_prompt_ids or b"")[-lost * WIDTH :]

    def _reply_end(self, head: TurnRow) -> int | None:
        end = self._moved_reply_end(head) or self._shortened_reply_end(head)
        if end is None and len(tail := (head.output_ids or b"")[-QUOTE_TOKENS * WIDTH :]) == QUOTE_TOKENS * WIDTH:
            end = self._end_of_last(tail, head)
        return end

    def _moved_reply_end(self, head: TurnRow) -> int | None:
        """For a reply that stands whole in another place, with its header."""
        header = (head.new_prompt_ids or b"")[-MIN_QUOTE_TOKENS * WIDTH :]
        return self._end_of_last(header + head.output_ids, head) if head.output_ids else None

    def _shortened_reply_end(self, head: TurnRow) -> int | None:
        """For a reply that stands in its place and ends as it did, as after its reasoning was stripped."""
        ending, start = (head.output_ids or b"")[-2 * WIDTH :], self._matched[head.turn] * WIDTH
        if len(ending) < 2 * WIDTH or not self._keeps_prompt(head):
            return None
        end = self._ids.find(ending[WIDTH:], start) + WIDTH
        return (end - start) // WIDTH if end > start and self._ids.endswith(ending, 0, end) else None

    def _end_of_last(self, part: bytes, head: TurnRow) -> int | None:
        end = self._ids.rfind(part) + len(part)
        shared = self._matched[head.turn] * WIDTH
        return (end - shared) // WIDTH if end >= len(part) and end > shared else None


def quotes_reply(ids: bytes, turn: TurnRow) -> bool:
    """Whether `ids` hold the middle or the end of the reply. Its first token may be split otherwise in a quotation."""
    text, size = (turn.output_ids or b"")[WIDTH:-WIDTH], QUOTE_TOKENS * WIDTH
    middle = max(0, len(text) - size) // (2 * WIDTH) * WIDTH
    samples = (text[middle : middle + size], text[-size:], text[-size - WIDTH : -WIDTH])
    return any(len(sample) >= MIN_QUOTE_TOKENS * WIDTH and sample in ids for sample in samples)


def _is_running(turn: TurnRow) -> bool:
    return turn.status == "running" and turn.output_ids is None


def _samples_alike(context: Context, request: Request) -> bool:
    return context.temperature == request.temperature


def _forks(context: Context, request: Request) -> bool:
    """Whether a prompt that extends this context is another agent's, which was handed its history."""
    if context is request.compressed:
        return False
    if context is request.caller or (request.name is not None and request.name != context.name):
        return True
    is_other_id = context.request_id != request.request_id
    return is_other_id and (bool(context.keeps_request_id) or not _samples_alike(context, request))
