"""A part of the trainer's step, as a span."""

from rollscope.tracer.format.records import PhaseRow
from rollscope.tracer.operations import Operation


class Phase(Operation[PhaseRow]):
    """Such as generation, the actor's update or a checkpoint."""
