"""A credential that only the worker knew reaches no reader, wherever in the conversation it stands."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollscope.queries.conversation.masks import noted_secrets
from rollscope.tracer import Recorder, secrets
from rollscope.tracer.tokens.vocabulary import Vocabulary
from support.exported import TOKENIZER, ids, invoke
from support.runs import tuples

IN_PROMPT, IN_REPLY, IN_ROW, UNKNOWN = "first-0a1b2c3d", "second-0a1b2c3d", "third-0a1b2c3d", "fourth-0a1b2c3d"


def test_no_reader_shows_it(run, receiver, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", IN_PROMPT)
    with Recorder(run, tokenizer=TOKENIZER) as recorder:
        secrets.register_secret(IN_REPLY)
        with recorder.trajectory("agent", step=1, dataset={"extra_info": {"password": IN_ROW}}) as trajectory:
            with trajectory.turn(ids(f"Log in with {IN_PROMPT} or {IN_ROW}, please.")) as turn:
                turn.generated(ids(f"I try {IN_REPLY} at /login?api_key={UNKNOWN} first."))
            with trajectory.tool_call("get", f'{{"url": "/login?api_key={UNKNOWN}", "as": "{IN_REPLY}"}}') as call:
                call.fail(f"401 for /login?api_key={UNKNOWN}")
    monkeypatch.delenv("JUDGE_API_KEY")
    secrets.replace_known(())

    invoke("export", "otlp", run, *receiver.arguments)
    shown = invoke("show", run, trajectory.id).output
    queried = repr(tuples(run, "SELECT text FROM messages UNION ALL SELECT output_text FROM turns"))
    for text in (repr(receiver.spans), shown, queried):
        assert "0a1b2c3d" not in text
        assert "Log in with [masked] or [masked], please." in text
        assert "I try [masked] at /login?api_key=[masked] first." in text
    assert tuples(run, "SELECT arguments, error FROM tool_calls") == [
        ('{"url": "/login?api_key=[masked]", "as": "[masked]"}', "401 for /login?api_key=[masked]")
    ]


def word_pieces():
    """It drops the space at the start of a text, as SentencePiece does."""
    names = ["▁Use", "▁open", "▁ses", "ame", "-4", "2.", "-", "4", "2", "▁now"]
    tokenizer = Tokenizer(models.WordLevel({name: token for token, name in enumerate(names)}, "-"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "secret", "spelling"),
    [
        (word_pieces(), "open sesame-42", [0, 1, 2, 3, 4, 5, 9]),
        (word_pieces(), "open sesame-42", [0] * 40 + [1, 2, 3, 6, 7, 8] + [9] * 40),
        (TOKENIZER, "ünïcödé-paßwört", ids("x" * 50 + "ünïcödé-paßwört" + "y" * 50)),
        (TOKENIZER, "секретный пароль", ids("x" * 50 + "секретный пароль" + "y" * 50)),
    ],
)
def test_it_is_found_however_it_is_split_into_tokens(run, tokenizer, secret, spelling):
    secrets.register_secret(secret)
    with Recorder(run, tokenizer=tokenizer) as recorder, recorder.trajectory("agent") as trajectory:
        trajectory.turn(spelling).end()
    ((masked,),) = tuples(run, "SELECT masked FROM stored.turns")
    assert noted_secrets(Vocabulary.of(tokenizer), spelling, masked) == {secret}
