"""The loop of every command that follows runs as they grow."""

import time
from collections.abc import Callable
from pathlib import Path

from rollscope.queries.reports.stuck import confirm_silence
from rollscope.queries.store import QueryError, Store
from rollscope.tracer.format.layout import RunError
from rollscope.tracer.text import one_line

MEMORY_LIMIT = "2GB"  # for DuckDB, which would otherwise help itself to most of a training node
IDLE_REST = 10  # After a look that found nothing to do, it rests this many times as long as the look took.


class Follower:
    """Calls `look` again and again. An unreadable run is reported once and tried again, as a filesystem comes back."""

    def __init__(
        self, directory: Path, warn: Callable[[str], object], *, pause: float = 1.0, longest_pause: float = 30.0
    ) -> None:
        self.directory, self.is_finished = directory, False
        self._warn, self._pause, self._longest_pause = warn, pause, longest_pause
        self._store: Store | None = None
        self._problem: str | None = None

    def store(self) -> Store:
        """The runs as they are now. It is opened on first use, and again after a problem."""
        if self._store is None:
            self._store = Store(self.directory, memory_limit=MEMORY_LIMIT)
            confirm_silence(self._store)
        self._store.refresh()
        return self._store

    def run(self, look: Callable[[], object], *, gives_up: Callable[[], bool] = lambda: False) -> None:
        """Until `is_finished` is set. `look` returns whether it found work. `gives_up` is asked if a problem lasts."""
        while True:
            started, was_busy = time.monotonic(), False
            try:
                was_busy, self._problem = bool(look()), None
            except (RunError, QueryError, OSError) as error:
                if isinstance(error, BrokenPipeError) or (self._problem and gives_up()):
                    raise
                if (problem := one_line(str(error).partition("\n")[0])) != self._problem:
                    self._warn(f"{problem} Trying again.")
                self._store, self._problem = None, problem
            if self.is_finished:
                return
            rest = (time.monotonic() - started) * (1 if was_busy else IDLE_REST)
            time.sleep(min(max(rest, self._pause), self._longest_pause))
