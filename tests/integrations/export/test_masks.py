"""A credential that is masked in a tool's result does not come back from the token ids."""

from types import SimpleNamespace

import pytest

from rollscope.integrations.export.step_report import report_step
from rollscope.queries import Store, load_replay
from rollscope.queries.conversation.masks import LEFT_OUT, ShownResult, find_masks
from rollscope.queries.export.selection import Selection
from rollscope.queries.export.steps import batches
from rollscope.tracer import Recorder, secrets
from support.exported import CALL, QUESTION, TOKENIZER, ids, invoke

KEY = "sk-0123456789abcdef"


def framed(result):
    return f"\n<|im_start|>user\n<tool_response>\n{result}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"


def record(recorder, shown, reply):
    with recorder.trajectory("tool_agent", step=1) as trajectory:
        with trajectory.turn(ids(QUESTION)) as turn:
            turn.generated(ids(CALL))
        with trajectory.tool_call("search", {}) as call:
            call.returned(f"The key {KEY} is wrong.")
        with trajectory.turn(ids(QUESTION + CALL + framed(shown))) as turn:
            turn.generated(ids(reply))
    return trajectory.id


def test_no_reader_decodes_it(run, receiver, monkeypatch):
    with monkeypatch.context() as worker:  # Only the worker knows it.
        worker.setattr(secrets, "_secrets", ())
        worker.setattr(secrets, "_in_json", ())
        secrets.register_secret(KEY)
        with Recorder(run, tokenizer=TOKENIZER) as recorder:
            echoed = record(recorder, f"The key {KEY} is wrong.", f"I saw {KEY}.")
            record(recorder, f"The key {KEY[:-2]}...", "It was cut.")

    invoke("export", "otlp", run, *receiver.arguments)
    store = Store(run)
    (name,) = store.runs
    report = report_step(store, name, batches(store, name)[0], SimpleNamespace(selection=Selection(), content=True), 8)
    for exported in (repr(receiver.spans), repr(report.tables)):
        assert KEY[:8] not in exported
        assert "I saw [masked]." in exported
        assert LEFT_OUT in exported

    replay = load_replay(store, echoed)
    whole = replay.context_before(2)
    assert "".join(replay.pieces(whole)) == replay.text(whole)
    for shown in (replay.text(whole), invoke("show", run, echoed, "--json").output):
        assert KEY not in shown
        assert "I saw [masked]." in shown


@pytest.mark.parametrize("stored", ["[masked]", "key: [masked]", "[masked] failed", "a=[masked] b=[masked] (.*)\n"])
@pytest.mark.parametrize("secret", [KEY, "two words\nand a line", "[masked]"])
def test_a_mask_is_located_anywhere_in_a_result(stored, secret):
    prompt = framed(stored.replace("[masked]", secret))
    masks = find_masks([ShownResult(1, stored, prompt)])
    assert (masks.hide(prompt), masks.unsafe_from) == (framed(stored), None)
