"""Keeps credentials out of the text that exports and replays decode from token ids.

Ids are stored as they were, so they can spell a credential that a reader does not know. The recorder notes where they
do. Where it did not, as in format 1, a tool's masked result is laid over the next prompt to see what each mask covers.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from rollscope.tracer.secret_patterns import find_by_position
from rollscope.tracer.secrets import MASK, MAX_LENGTH, MIN_LENGTH, mask_by_position, merged
from rollscope.tracer.tokens.vocabulary import Vocabulary

LEFT_OUT = "[left out: it may hold a credential]"

# What chat templates put around a result. They bound a mask that has no text of its own on that side.
_OPENING = r"(?:<tool_response>|<\|end_header_id\|>|<\|im_start\|>tool\n|<\|observation\|>)\s*+"
_CLOSING = r"</?tool_response>|<\|\w+\|>|<end_of_turn>"
_WILDCARD = rf"((?:(?!{_CLOSING}).){{{MIN_LENGTH},{MAX_LENGTH}}}?)"


class ShownResult(NamedTuple):
    turn: int  # whose prompt follows the call
    text: str
    prompt: str  # what that turn added, decoded


@dataclass(frozen=True)
class Masks:
    """Those of one rollout."""

    secrets: tuple[str, ...] = ()
    unsafe_from: int | None = None  # the first turn whose prompt may hold a credential that could not be located

    @classmethod
    def of(cls, secrets: Iterable[str], unsafe_from: int | None = None) -> Self:
        return cls(tuple(sorted(set(secrets), key=len, reverse=True)), unsafe_from)

    def hide(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, MASK)
        return mask_by_position(text)

    def hide_in_pieces(self, pieces: list[str]) -> list[str]:
        """The mask goes to the piece in which a credential starts."""
        text = "".join(pieces)
        spans = [found.span() for secret in self.secrets for found in re.finditer(re.escape(secret), text)]
        if not (spans := merged(spans + find_by_position(text))):
            return pieces
        characters, edges = list(text), [0, *accumulate(map(len, pieces))]
        for start, end in spans:
            characters[start:end] = [MASK, *[""] * (end - start - 1)]
        return ["".join(characters[start:end]) for start, end in pairwise(edges)]

    def is_unsafe(self, turn: int) -> bool:
        """A later prompt repeats an earlier one after a compression."""
        return self.unsafe_from is not None and turn >= self.unsafe_from


def masked_text(result: str | None, delivered: str | None) -> str | None:
    """The text of a call to look for in the next prompt, if the call has a mask."""
    text = result if delivered is None or has_lost_a_mask(result, delivered) else delivered
    return text if text and MASK in text else None


def has_lost_a_mask(result: str | None, delivered: str | None) -> bool:
    """The loop may then have cut a credential in two, and the worker does not recognise a part of one."""
    return delivered is not None and delivered.count(MASK) < (result or "").count(MASK)


def noted_secrets(vocabulary: Vocabulary, ids: Sequence[int], masked: Sequence[int] | None) -> set[str]:
    """The credentials that the recorder found in a turn. `ids` are its `new_prompt_ids` and then its `output_ids`."""
    secrets = set()
    for start, stop, skipped_before, skipped_after in zip(*[iter(masked or ())] * 4, strict=False):
        text = vocabulary.decode(list(ids[start:stop]))
        secrets.add(text[skipped_before : len(text) - skipped_after])
    return secrets - {""}


def find_masks(results: Iterable[ShownResult], noted: Iterable[str] = ()) -> Masks:
    secrets = set(noted)
    unlocated = []
    for turn, text, prompt in results:
        found = [secret for match in _pattern(text).finditer(prompt) for secret in match.groups()]
        if not found and text.strip() not in prompt:  # The model may have been shown the mask itself.
            unlocated.append(turn)
        # Of "Bearer abc", a model is as likely to repeat "abc".
        forms = (form for secret in found for form in (secret, max(secret.split(), key=len, default="")))
        secrets.update(form for form in forms if len(form) >= MIN_LENGTH and MASK not in form)
    return Masks.of(secrets, min(unlocated, default=None))


def _pattern(text: str) -> re.Pattern[str]:
    """Its groups are atomic, so that many masks do not multiply the work."""
    head, *middle, tail = map(re.escape, text.strip().split(MASK))
    ends = [*middle, tail or rf"(?=\s*(?:{_CLOSING}|\Z))"]
    return re.compile((head or _OPENING) + "".join(f"(?>{_WILDCARD}{end})" for end in ends), re.DOTALL)
