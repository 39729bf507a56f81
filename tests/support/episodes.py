"""Rollouts that are whole and consistent, as a loop and a trainer would record them, with a real tokenizer."""

import json

from support.runs import byte_tokenizer

TOKENIZER = byte_tokenizer()
TOKENIZER.add_special_tokens(["<|im_start|>", "<|im_end|>"])
OPEN_REPLY = "<|im_start|>assistant\n"


def ids(text):
    return TOKENIZER.encode(text).ids


def message(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


class Episode:
    def __init__(self, recorder, question="What is the capital of Peru?", *, agent="agent", **identity):
        dataset = {"raw_prompt": [{"role": "user", "content": question}]} | identity.pop("dataset", {})
        self.recorder, self.trajectory = recorder, recorder.trajectory(agent, dataset=dataset, **identity)
        self.id, self.question = self.trajectory.id, question
        self.segments = []
        self._open_segment(message("user", question) + OPEN_REPLY)

    def say(self, text, **metadata):
        reply = ids(f"{text}<|im_end|>")
        with self.trajectory.turn(self.prompt + self.response) as turn:
            turn.generated(reply, [-0.25] * len(reply), **metadata)
        self._extend(reply, trained=True)
        return self

    def call(self, tool, arguments, result, *, shown=None, error=None, thought="", **returned):
        self.say(f"{thought}<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>")
        with self.trajectory.tool_call(tool, arguments) as call:
            call.fail(error) if error else call.returned(result, **returned)
            call.will_show(shown or result)
        answer = message("user", f"<tool_response>\n{shown or result}\n</tool_response>")
        self._extend(ids(f"\n{answer}{OPEN_REPLY}"), trained=False)
        return self

    def summarise(self, summary, kind="summary"):
        before = len(self.prompt + self.response)
        self._open_segment(message("user", self.question) + message("user", summary) + OPEN_REPLY)
        with self.trajectory.compression(kind) as compression:
            compression.compressed(tokens_before=before, tokens_after=len(self.prompt), summary=summary)
        return self

    def end(self, reward=1.0, *, advantage=None, end_reason="answered", parts=None):
        row = self.trajectory.row
        for number, (prompt, response, mask, logprobs) in enumerate(self.segments):
            self.trajectory.sequence(prompt, response, mask, logprobs)
            if advantage is not None:
                values = {"advantages": advantage, "logprobs": logprobs, "rollout_logprobs": logprobs, "reward": reward}
                identity = {"step": row.step, "group_id": row.group_id, "rollout_n": row.rollout_n, "sequence": number}
                self.recorder.update(response_mask=mask, **identity, **values)
        with self.trajectory.reward() as scoring:
            scoring.scored(reward, reward_extra_info=parts)
        self.trajectory.note(reward_extra_info=parts)
        self.trajectory.end_reason = end_reason
        self.trajectory.end()
        return self

    def _open_segment(self, prompt):
        self.prompt, self.response, self.mask, self.logprobs = ids(prompt), [], [], []
        self.segments.append((self.prompt, self.response, self.mask, self.logprobs))

    def _extend(self, tokens, *, trained):
        self.response += tokens
        self.mask += [int(trained)] * len(tokens)
        self.logprobs += [-0.25 * trained] * len(tokens)
