"""The token layouts of six families of chat templates, and rollouts recorded in them."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass

from support.runs import byte_tokenizer


@dataclass(frozen=True)
class Layout:
    special: tuple[str, ...]
    start: str
    message: Callable[[str, str], str]
    open_reply: str
    close_call: str  # what the model generates after a call
    close_answer: str
    results: Callable[[list[str]], str]  # from the end of a reply to the start of the next one's header
    shown: Callable[[str], str] = str  # a result as its message has it

    @functools.cached_property
    def tokenizer(self):
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens(list(self.special))
        return tokenizer


def _quoted(text):
    return json.dumps(text, ensure_ascii=False)


def _tagged(results):
    return "".join(f"\n<tool_response>\n{result}\n</tool_response>" for result in results)


def _llama(role, text):
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}<|eot_id|>"


def _gemma(role, text):
    return f"<start_of_turn>{'model' if role == 'assistant' else role}\n{text}<end_of_turn>\n"


def _harmony(role, text):
    return f"<|start|>{role}{'<|channel|>final' * (role == 'assistant')}<|message|>{text}<|end|>"


LAYOUTS = {
    "chatml": Layout(
        ("<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_response>", "</tool_response>"),
        "",
        lambda role, text: f"<|im_start|>{role}\n{text}<|im_end|>\n",
        "<|im_start|>assistant\n",
        *["<|im_end|>"] * 2,
        lambda results: f"\n<|im_start|>user{_tagged(results)}<|im_end|>\n",
    ),
    "llama": Layout(
        ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
        "<|begin_of_text|>",
        _llama,
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|eom_id|>",
        "<|eot_id|>",
        lambda results: "".join(_llama("ipython", _quoted(result)) for result in results),
        _quoted,
    ),
    "gemma": Layout(
        ("<bos>", "<start_of_turn>", "<end_of_turn>"),
        "<bos>",
        _gemma,
        "<start_of_turn>model\n",
        *["<end_of_turn>"] * 2,
        lambda results: "\n" + "".join(_gemma("user", result.strip()) for result in results),
        str.strip,
    ),
    "glm": Layout(
        ("[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
        "[gMASK]<sop>",
        lambda role, text: f"<|{role}|>\n{text}",
        "<|assistant|>",
        "<|observation|>",
        "<|user|>",
        _tagged,
    ),
    "phi": Layout(
        ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
        "",
        lambda role, text: f"<|{role}|>\n{text}<|end|>\n",
        "<|assistant|>\n",
        *["<|end|>"] * 2,
        lambda results: "\n" + "".join(f"<|user|>\n{result}<|end|>\n" for result in results),
    ),
    "gpt-oss": Layout(
        ("<|start|>", "<|message|>", "<|channel|>", "<|end|>", "<|call|>", "<|return|>"),
        "",
        _harmony,
        "<|start|>assistant",
        "<|call|>",
        "<|return|>",
        lambda results: "".join(_harmony("functions.look to=assistant<|channel|>commentary", each) for each in results),
    ),
}


def script(layout, rounds):
    """Each turn's added prompt, its reply and its calls' results, for a rollout that gets `rounds` of results."""
    added = layout.start + layout.message("system", "Be brief.") + layout.message("user", "Where is Ys?")
    for number, results in enumerate([*rounds, []]):
        reply = f"Look {number}.{layout.close_call}" if results else f"At sea.{layout.close_answer}"
        yield added + layout.open_reply, reply, results
        added = layout.results(results)


def record_script(recorder, tokenizer, turns, **identity):
    context = []
    with recorder.trajectory("agent", **identity) as trajectory:
        for added, reply, results in turns:
            context = context + tokenizer.encode(added).ids
            with trajectory.turn(context) as turn:
                turn.generated(output := tokenizer.encode(reply).ids)
            context = context + output
            for result in results:
                result, arguments = result if isinstance(result, tuple) else (result, {})
                with trajectory.tool_call("look", arguments) as call:
                    call.returned(result)
                    call.will_show(result)
    return trajectory.id
