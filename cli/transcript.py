"""A rollout as lines for a terminal. Recorded text is indented, so that it cannot pass for a heading of ours."""

from collections.abc import Iterator, Mapping

import click

from rollscope.queries import Replay
from rollscope.queries.checks.findings import Finding
from rollscope.queries.conversation.context_diff import compression_diff
from rollscope.queries.conversation.messages import new_messages, read_reply
from rollscope.queries.conversation.replay import Call, Compression, Turn
from rollscope.tracer.text import one_line, printable

_SEVERITY_COLOURS = {"error": "red", "warning": "yellow", "info": "blue"}


def transcript(replay: Replay, findings: list[Finding], only_turn: int | None = None) -> Iterator[str]:
    yield click.style(one_line(f"Rollout {replay.trajectory_id} of {replay.run}"), bold=True)
    split = "validation" if replay.validate else "training"
    identity = {
        "step": replay.step,
        "group": replay.group_id,
        "sample": replay.sample_index,
        "rollout": replay.rollout_n,
    }
    yield _facts({"split": split, **identity, "loop": replay.agent or None})
    outcome = {
        "status": replay.status,
        "end": replay.end_reason,
        "reward": replay.reward,
        "advantage": replay.advantage,
    }
    yield _facts(outcome | {"seconds": replay.seconds})
    if replay.imported:
        yield one_line(replay.imported)
    if replay.pruned:
        yield "Its tokens and text were pruned."

    if only_turn in (None, 0):
        for call in replay.calls_of(None):
            yield from _call(call)
    for turn in replay.turns:
        if only_turn in (None, turn.turn):
            yield from _turn(replay, turn, with_whole_prompt=only_turn is not None)
            yield from _findings([finding for finding in findings if finding.turn == turn.turn])
    if only_turn is None:
        yield from _outcome(replay)
        yield from _findings([finding for finding in findings if finding.turn not in {t.turn for t in replay.turns}])


def _turn(replay: Replay, turn: Turn, *, with_whole_prompt: bool) -> Iterator[str]:
    sizes = {"tokens in": turn.prompt_tokens or None, "out": turn.output_tokens, "seconds": turn.seconds}
    status = {} if turn.status == "ok" else {"status": turn.status}
    yield f"\n{click.style(f'Turn {turn.turn}', bold=True, underline=True)}  {_facts(status | sizes)}".rstrip()
    for compression in replay.compressions_of(turn.turn):
        yield from _compression(replay, turn, compression)
    if with_whole_prompt and (prompt := replay.prompt_ids(turn)):
        yield from _block("whole prompt", replay.text(prompt), "cyan")
    elif replay.is_rewritten(turn):
        yield from _block(f"the new context, from token {turn.shared_tokens} on", replay.added_by(turn), "magenta")
    else:
        for message in new_messages(replay, turn):
            yield from _block(message.role, message.text, "cyan")
    reply = read_reply(replay, turn)
    yield from _block("reasoning", reply.reasoning, "blue")
    yield from _block("model", reply.text, "blue")
    yield from _block("error", turn.traceback or turn.error, "red")
    for call in replay.calls_of(turn.turn):
        yield from _call(call)


def _compression(replay: Replay, turn: Turn, compression: Compression) -> Iterator[str]:
    facts: dict[str, object] = {
        "kind": compression.kind,
        "tokens before": compression.tokens_before,
        "after": compression.tokens_after,
    }
    if compression.status == "ok" and (diff := compression_diff(replay, turn)):
        facts |= {"removed": diff.removed, "kept": diff.kept, "added": diff.added}
    yield f"{click.style('compression', 'magenta')}  {_facts(facts)}"
    yield from _block("summary", compression.summary, "magenta")
    yield from _block("error", compression.error, "red")


def _call(call: Call) -> Iterator[str]:
    title = click.style(one_line(f"call {call.tool or '(no name)'}"), "green" if call.status == "ok" else "red")
    yield f"{title}  {_facts({'status': call.status, 'seconds': call.seconds})}"
    yield from _indented(call.arguments or "")
    yield from _block("error", call.traceback or call.error, "red")
    yield from _block("returned" + ", and never shown to the model" * (call.delivered is None), call.result, "green")
    if call.delivered != call.result:
        yield from _block("the model was shown", call.delivered, "yellow")


def _outcome(replay: Replay) -> Iterator[str]:
    yield ""
    yield from _block("error", replay.traceback or replay.error, "red")
    for reward in replay.rewards:
        yield from _block("error in the reward", reward.traceback or reward.error, "red")
    for item in replay.sequences:
        sizes = {"tokens": item.prompt_tokens + item.response_tokens, "trained": item.trained_tokens}
        yield f"sequence {item.sequence}  {_facts(sizes | {'reward': item.reward, 'advantage': item.advantage})}"


def _findings(findings: list[Finding]) -> Iterator[str]:
    for finding in findings:
        title = f"{finding.severity}: {finding.kind}"
        yield from _block(title, f"{finding.detail}\n{finding.advice}", _SEVERITY_COLOURS[finding.severity])


def _block(title: str, text: str | None, colour: str) -> Iterator[str]:
    if text:
        yield click.style(one_line(title), colour)
        yield from _indented(text)


def _indented(text: str) -> Iterator[str]:
    return (f"    {line}" for line in printable(text).removesuffix("\n").split("\n") if text)


def _facts(facts: Mapping[str, object]) -> str:
    shown = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in facts.items()}
    return click.style(
        one_line(", ".join(f"{name} {value}" for name, value in shown.items() if value is not None)), dim=True
    )
