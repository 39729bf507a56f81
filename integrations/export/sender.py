"""Delivers spans in requests that a receiver takes, and waits out its bad moments."""

import random
import time
from collections.abc import Callable, Iterable, Iterator

from opentelemetry.sdk.trace import ReadableSpan

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.export.following import Outage
from rollscope.integrations.export.settings import SMALLEST_REQUEST, Destination
from rollscope.integrations.export.spans import Draft, SpanBuilder
from rollscope.integrations.export.transports import Receipt, Refused, TooLarge, Transport, Unavailable

MAX_SPANS = 512  # as the stock batch exporter, which is what receivers are tuned for
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 10.0
KEPT_REASONS = 5


class Sender:
    def __init__(
        self, destination: Destination, *, max_bytes: int, retry_for: float, is_known: bool, warn: Callable[[str], None]
    ) -> None:
        """Unless the receiver `is_known` to exist, one that was never reached is taken for a typo."""
        self.destination, self._transport = destination, Transport(destination)
        self._max_bytes, self._retry_for, self._is_known, self._warn = max_bytes, retry_for, is_known, warn
        self._is_down = False
        self.accepted = 0
        self.rejected = 0
        self._reasons: set[str] = set()

    def deliver(self, drafts: Iterable[Draft], builder: SpanBuilder) -> Iterator[list[Draft]]:
        """Yields each batch once the receiver has answered for it."""
        for batch, spans, size in self._batches(drafts, builder):
            try:
                receipt = self._send(spans)
            except Refused as problem:
                refused = min(size, self._max_bytes)
                if not isinstance(problem, TooLarge) or refused <= SMALLEST_REQUEST:
                    raise ConfigError(f"{self.destination} {problem}") from None
                self._max_bytes = max(refused // 2, SMALLEST_REQUEST)
                yield from self.deliver(batch, builder)
            else:
                self._count(receipt, len(batch))
                yield batch

    def close(self) -> None:
        self._transport.close()

    def _batches(
        self, drafts: Iterable[Draft], builder: SpanBuilder
    ) -> Iterator[tuple[list[Draft], list[ReadableSpan], int]]:
        batch: list[Draft] = []
        spans: list[ReadableSpan] = []
        total = builder.envelope_bytes
        for draft in drafts:
            span, size = builder.build(draft, self._max_bytes - builder.envelope_bytes)
            if batch and (total + size > self._max_bytes or len(batch) == MAX_SPANS):
                yield batch, spans, total
                batch, spans, total = [], [], builder.envelope_bytes
            batch.append(draft)
            spans.append(span)
            total += size
        if batch:
            yield batch, spans, total

    def _send(self, spans: list[ReadableSpan]) -> Receipt:
        deadline, pause = time.monotonic() + self._retry_for, FIRST_PAUSE
        while True:
            try:
                receipt = self._transport.send(spans)
            except Unavailable as problem:
                self._is_known |= problem.was_reached
                hint = "" if problem.was_reached else f" {self.destination.hint}"
                left = deadline - time.monotonic()
                if left <= 0 or not self._is_known:
                    raise Outage(f"{self.destination} {problem}.{hint}") from None
                if not self._is_down and (pause > 4 * FIRST_PAUSE or not problem.was_reached):
                    self._is_down = True
                    self._warn(f"{self.destination} {problem}.{hint} Trying again; nothing is lost.")
                asked = problem.retry_after or 0
                time.sleep(min(asked if asked > 0 else pause * random.uniform(0.8, 1.2), left))
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                if self._is_down:
                    self._warn(f"{self.destination} is back.")
                self._is_known, self._is_down = True, False
                return receipt

    def _count(self, receipt: Receipt, sent: int) -> None:
        """OTLP does not say which spans were rejected, and forbids sending them again."""
        rejected = min(max(receipt.rejected, 0), sent)
        self.accepted, self.rejected = self.accepted + sent - rejected, self.rejected + rejected
        reason = receipt.message or "it gave no reason"
        if (rejected or receipt.message) and reason not in self._reasons and len(self._reasons) < KEPT_REASONS:
            self._reasons.add(reason)
            what = f"rejected {rejected:,} of {sent:,} spans" if rejected else "warns"
            self._warn(f"{self.destination} {what}: {reason}")
