"""Records a crash in a legacy worker while it joins finished rollouts into one batch."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rollscope.tracer import Recorder

ASSEMBLY_PHASE = "assemble_batch"


@contextmanager
def recording_assembly_crash(recorder: Recorder, step: int | None) -> Iterator[None]:
    """Around a worker's whole batch. It leaves a failed phase, unless a rollout has the error on record already."""
    try:
        yield
    except Exception as error:
        if all(frame.f_code.co_name != "_run_agent_loop" for frame, _ in traceback.walk_tb(error.__traceback__)):
            with recorder.phase(ASSEMBLY_PHASE, step=step) as phase:
                phase.fail(error)
        raise
