"""Observes tool calls from both sides: what the tool really did, and what verl made of it for the model."""

import json
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from verl.tools.schemas import ToolResponse

from rollscope.integrations.patching import Wrapper
from rollscope.integrations.verl import versions
from rollscope.integrations.verl.hooks.deadline import DeadlineExceeded, within_deadline
from rollscope.integrations.verl.hooks.rollout import Rollout, current_rollout
from rollscope.tracer import ToolCall, current_tool_call
from rollscope.tracer.operations import running_tool_call


@dataclass
class _Dispatch:
    """A call on its way through `ToolAgentLoop._call_tool`."""

    loop: object
    reached_tool: bool = False


_dispatch: ContextVar[_Dispatch | None] = ContextVar("rollscope_dispatch", default=None)
# The call whose tool is running. What that tool calls in turn, `super()` included, is part of the same call.
_running: ContextVar[ToolCall | None] = ContextVar("rollscope_running", default=None)


async def call_tool(original: Wrapper, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Around `ToolAgentLoop._call_tool`, which turns errors into text and cuts long results."""
    rollout, outer = current_rollout(), _dispatch.get()
    parsed: Any = args[0] if args else kwargs.get("tool_call")
    is_nested = outer is not None and outer.loop is loop and running_tool_call() is not None
    if rollout is None or is_nested or not hasattr(parsed, "arguments"):
        return await original(loop, *args, **kwargs)

    dispatch = _Dispatch(loop)
    with rollout.trajectory.tool_call(getattr(parsed, "name", ""), parsed.arguments) as call:
        _dispatch.set(dispatch)
        try:
            outcome = await original(loop, *args, **kwargs)
        finally:
            if _dispatch.get() is dispatch:
                _dispatch.set(outer)
        with rollout.guard("what the model was shown"):
            shown = outcome[0].text or ""
            call.will_show(shown)
            if not dispatch.reached_tool:
                agent_data = args[2] if len(args) > 2 else kwargs.get("agent_data")
                _explain_unreached(call, parsed, getattr(agent_data, "_active_tools", loop.tools), outcome)
        return outcome


def _explain_unreached(call: ToolCall, parsed: Any, tools: Any, outcome: Any) -> None:
    text = outcome[0].text or ""
    if parsed.name not in tools and text.startswith(versions.UNKNOWN_TOOL):
        call.fail(text, "unknown_tool")
        return
    try:
        json.loads(parsed.arguments)
    except (ValueError, TypeError) as error:
        call.fail(f"Invalid JSON in the arguments: {error}", "malformed")
    else:  # A subclass answered the call by itself.
        record_outcome(call, outcome)


async def execute(original: Wrapper, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Around `BaseTool.execute`, the only place from which the exception and the uncut result can be seen."""
    arguments = args[1] if len(args) > 1 else kwargs.get("parameters")
    return await _run(lambda: original(tool, *args, **kwargs), tool, arguments, record_outcome)


async def call_function(original: Wrapper, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Around `FunctionTool.call`."""
    arguments = args[0] if args else kwargs.get("parameters")
    return await _run(lambda: original(tool, *args, **kwargs), tool, arguments, _record_function_outcome)


async def create(original: Wrapper, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Around `BaseTool.create`, whose failure is the failure of the call."""
    rollout, call = current_rollout(), current_tool_call()
    if rollout is None or call is None or call is _running.get():
        return await original(tool, *args, **kwargs)
    return await _inside(rollout, call, lambda: original(tool, *args, **kwargs))


async def release(original: Wrapper, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The same, around `BaseTool.release`. An exception from there would fail the whole rollout."""
    with suppress(DeadlineExceeded):
        return await create(original, tool, *args, **kwargs)


async def _run(run_tool: Wrapper, tool: Any, arguments: object, record: Callable[[ToolCall, Any], None]) -> Any:
    rollout, dispatched = current_rollout(), current_tool_call()
    if rollout is None or (dispatched is not None and dispatched is _running.get() and not dispatched.has_turns):
        return await run_tool()
    if dispatched is _running.get():  # a sub-agent's call, inside the call that runs that sub-agent
        dispatched = None
    name = getattr(tool, "name", type(tool).__name__)
    with nullcontext(dispatched) if dispatched else rollout.trajectory.tool_call(name, arguments) as call:
        call.retry()
        try:
            outcome = await _inside(rollout, call, run_tool)
        except DeadlineExceeded as error:  # As text, since a loop other than verl's may not expect an exception.
            outcome = ToolResponse(text=f"Error: {name} timed out: {error}"), 0.0, {}
        with rollout.guard("a tool's result"):
            record(call, outcome)
        return outcome


async def _inside(rollout: Rollout, call: ToolCall, run_tool: Wrapper) -> Any:
    if dispatch := _dispatch.get():
        dispatch.reached_tool = True
    timeouts = rollout.job.options.tool_timeout
    seconds = timeouts.get(call.row.tool or "", timeouts.get("default"))
    outer = _running.get()
    _running.set(call)
    try:
        work = _named_for_py_spy(call.row.span_id, run_tool)
        return await (work if seconds is None else within_deadline(work, seconds, call))
    except Exception as error:
        call.fail(error)
        raise
    finally:
        if _running.get() is call:
            _running.set(outer)


async def _named_for_py_spy(rollscope_span_id: str, run_tool: Wrapper) -> Any:
    """When a tool freezes the interpreter, py-spy reads this argument from outside to learn which call it is."""
    return await run_tool()


def record_outcome(call: ToolCall, outcome: Any) -> None:
    if not (isinstance(outcome, tuple | list) and len(outcome) == 3):
        call.returned(None, returned=outcome)
        call.fail(f"execute() returned a {type(outcome).__name__}, not (ToolResponse, reward, metrics).")
        return
    response, reward, metrics = outcome
    fields = dict(getattr(response, "__dict__", None) or {"text": response})
    text = fields.pop("text", None)
    call.returned(
        text, reward=reward, metadata=metrics, **{key: value for key, value in fields.items() if value is not None}
    )


def _record_function_outcome(call: ToolCall, returned: Any) -> None:
    from verl.tools.function_tool import normalize_function_tool_return  # since verl 0.8

    try:
        outcome = normalize_function_tool_return(returned)
    except Exception as error:  # verl is about to hit the same error, and to tell only the model.
        call.returned(None, returned=returned)
        call.fail(error)
    else:
        record_outcome(call, outcome)
