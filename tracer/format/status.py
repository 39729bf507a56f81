"""The content of a writer's status file, and the heartbeats that it is made from."""

from msgspec import Struct, field


class Blockage(Struct):
    """One function holds an event loop, or the whole interpreter."""

    seconds: float
    stack: list[str]
    culprit: str | None  # the span of the call that runs it, if a call does
    starved: list[str] = []  # the other open spans on that loop


class Activity(Struct, omit_defaults=True):
    """What a slow call is doing."""

    stack: int | None = None  # an index into `Heartbeat.stacks`, as hundreds of calls tend to wait on one line
    server: str | None = None
    progress: str | None = None
    is_queued: bool = False
    queued_seconds: float = 0.0


class Heartbeat(Struct, kw_only=True):
    """What a recording process says of itself, twice a second."""

    losses: dict[str, int] = {}
    stacks: list[list[str]] = []
    activities: dict[str, Activity] = {}  # by span
    blocked_loops: list[Blockage] = []
    slow_seconds: dict[str, float] = {}  # each kind of call's 99th percentile, by "<kind> <name>"
    open_spans: list[int] | None = None  # sent once, to a scribe that replaces a killed one
    is_last: bool = False


class WriterStatus(Struct, kw_only=True):
    """The content of writers/<writer>.json. Times are seconds since 1970 on the writer's clock."""

    trainer: str | None = None  # the writer whose exit is the end of this one's job
    host: str = ""
    pid: int = 0
    scribe_pid: int = 0
    config: str | None = None  # a digest in configs/
    stuck_after: dict[str, float] = {}
    started_at: float = 0.0
    heard_at: float = 0.0  # the last heartbeat of the recording process
    updated_at: float = 0.0  # when its scribe wrote this
    exited: bool = False
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    frozen: Blockage | None = None  # what the scribe saw from outside, while no heartbeat came
    scribe_losses: dict[str, int] = {}
