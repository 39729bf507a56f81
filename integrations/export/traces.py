"""Exports spans over OTLP: each once, when its rollout has ended or holds a stuck call."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from rollscope.integrations.export.checkpoints import Ledger, key_of
from rollscope.integrations.export.following import Plan
from rollscope.integrations.export.sender import Sender
from rollscope.integrations.export.spans import Draft, SpanBuilder, marker_id
from rollscope.integrations.export.transports import routing_headers
from rollscope.queries import OpenCall, Store, stuck_calls
from rollscope.queries.export.masks import masks_of_step
from rollscope.queries.export.selection import selected_rollouts, selected_steps
from rollscope.queries.export.spans import span_keys, span_records

_REJECTED = "were rejected"
_KNOWN = "had been sent before (--again sends them again)"
_WAITING = "wait for their rollouts to end"
_UNTIMED = "are left out, because they were imported without times"


class TraceExport:
    def __init__(self, sender: Sender, plan: Plan, weave: Callable[[str], dict[str, str]] | None = None) -> None:
        """`weave` gives the resource attributes that lead a run's spans to its project."""
        self._sender, self._plan, self._weave = sender, plan, weave
        self._ledgers: dict[str, Ledger] = {}
        self._seen: dict[tuple[str, int | None], object] = {}
        self._held_back: dict[tuple[str, int | None], Counter[str]] = {}

    def catch_up(self, store: Store, *, is_last: bool) -> bool:
        before = self._sender.accepted
        for run in store.runs:
            stuck: dict[int | None, dict[str, OpenCall]] = defaultdict(dict)
            for call in stuck_calls(store, run=run, after=self._plan.after):
                stuck[call.step][call.span_id] = call
            for step, version in selected_steps(store, run, self._plan.selection).items():
                sight = (version, frozenset(stuck[step]))
                if self._seen.get((run, step)) != sight:
                    self._send_step(store, run, step, stuck[step])
                    self._seen[run, step] = sight
        return self._sender.accepted > before

    def summary(self) -> str:
        counts = sum(self._held_back.values(), Counter({_REJECTED: self._sender.rejected}))
        notes = [f"{count:,} {fate}." for fate, count in counts.items() if count]
        return " ".join([f"Sent {self._sender.accepted:,} spans to {self._sender.destination}.", *notes])

    def _send_step(self, store: Store, run: str, step: int | None, stuck: dict[str, OpenCall]) -> None:
        weave = self._weave and self._weave(run)
        if run not in self._ledgers:
            routing = routing_headers(self._sender.destination)
            destination = f"{self._sender.destination} {weave}" + "".join(f" {name}={value}" for name, value in routing)
            self._ledgers[run] = Ledger.open(store, run, destination, state=self._plan.state, again=self._plan.again)
        ledger = self._ledgers[run]
        due, rollouts = self._find_due(store, run, step, stuck, ledger.keys(step))
        if not due:
            return
        masks = masks_of_step(store, run, step, list(rollouts)) if self._plan.content else {}
        builder = SpanBuilder(store, run, content=self._plan.content, weave=weave, masks=masks)

        def drafts() -> Iterator[Draft]:
            for record in span_records(store, run, step, list(rollouts), content=self._plan.content):
                call = stuck.get(record.span_id) if record.status == "running" else None
                if key_of(record.trajectory_id, marker_id(call.span_id) if call else record.span_id) in due:
                    yield builder.draft(record, call)

        for batch in self._sender.deliver(drafts(), builder):
            ledger.add(step, (draft.key for draft in batch))
            self._plan.progress(f"{run}, step {step}: {self._sender.accepted:,} spans sent")

    def _find_due(
        self, store: Store, run: str, step: int | None, stuck: dict[str, OpenCall], sent: set[bytes]
    ) -> tuple[set[bytes], set[str]]:
        """The keys of the spans to send now, and the rollouts that they are in."""
        statuses = selected_rollouts(store, run, step, self._plan.selection)
        troubled = {call.trajectory_id for call in stuck.values()}
        due, rollouts, counts = set(), set(), Counter[str]()
        for span in span_keys(store, run, step) if statuses else ():
            if span.trajectory_id not in statuses:
                continue
            is_marked = span.is_open and span.span_id in stuck
            key = key_of(span.trajectory_id, marker_id(span.span_id) if is_marked else span.span_id)
            is_settled = statuses[span.trajectory_id] != "running" or span.trajectory_id in troubled
            if key in sent:
                counts[_KNOWN] += 1
            elif not span.is_timed:
                counts[_UNTIMED] += 1
            elif is_marked or (is_settled and not span.is_open):
                due.add(key)
                rollouts.add(span.trajectory_id)
            else:
                counts[_WAITING] += 1
        counts[_KNOWN] = self._held_back.get((run, step), counts)[_KNOWN]  # not those that this export sent itself
        self._held_back[run, step] = counts
        return due, rollouts
