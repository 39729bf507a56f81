"""Reads the frames of other threads, which the plain attributes cannot do without now and then crashing the process."""

import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_FRAME_AND_SUCCESSOR = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))


def thread_frames(thread_id: int) -> list[FrameType]:
    """From the outermost to the innermost."""
    return _with_callers(uninterrupted(sys._current_frames).get(thread_id))


def frames_of_threads() -> Iterator[list[FrameType]]:
    return map(_with_callers, uninterrupted(sys._current_frames).values())


def coroutine_frames(awaitable: Any) -> list[FrameType]:
    frames: list[FrameType] = []
    while awaitable is not None:
        if type(awaitable).__name__ in ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper"):
            # These hide what they drive, which for @asynccontextmanager is the code that matters.
            awaitable = next(iter(gc.get_referents(awaitable)), None)
        for frame, successor in _FRAME_AND_SUCCESSOR:
            if hasattr(awaitable, successor):
                # Ray's compiled coroutines have none.
                frames += filter(None, [uninterrupted(getattr, awaitable, frame, None)])
                awaitable = getattr(awaitable, successor)
                break
        else:
            break
    return frames


def variables_of(frame: FrameType) -> dict[str, Any]:
    return dict(uninterrupted(getattr, frame, "f_locals"))


def variable_of(frame: FrameType, name: str) -> Any:
    """None if there is none. Other frames are left alone, since a frame keeps alive all that a look has seen."""
    code = frame.f_code
    return variables_of(frame).get(name) if name in code.co_varnames + code.co_cellvars + code.co_freevars else None


def _with_callers(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = uninterrupted(getattr, frame, "f_back")
    return frames[::-1]


def uninterrupted(builtin: Callable[..., Any], *arguments: object) -> Any:
    """For a builtin that makes an object from another thread's state: a frame, a future's callbacks, a context's copy.

    In Python 3.11 that allocation may start a garbage collection. A finalizer then lets the other thread run, and the
    builtin goes on with pointers to freed memory. So the collector is held off for the call.
    """
    if not gc.isenabled():
        return builtin(*arguments)
    calls: tuple[Callable[[], Any], ...] = (gc.disable, functools.partial(builtin, *arguments), gc.enable)
    try:
        # `map` runs all three without any bytecode, so no other thread runs, or finds the collector switched off.
        _, result, _ = map(operator.call, calls)
    except BaseException:
        gc.enable()
        raise
    return result
