"""Findings, as several pages show them."""

from collections.abc import Sequence

from rollscope.dashboard import parts, place, words
from rollscope.dashboard.tree import Element, el
from rollscope.queries.findings import Finding, FindingGroup


def address_of(finding: Finding) -> str:
    """The narrowest place that it names."""
    if finding.trajectory_id is not None and finding.token is not None:
        return place.tokens(finding.trajectory_id, finding.turn, finding.sequence, finding.token)
    if finding.trajectory_id is not None:
        return place.replay(finding.trajectory_id, finding.turn)
    if finding.group_id is not None:
        return place.group(finding.run, finding.step, False, finding.group_id)
    return place.step(finding.run, finding.step)


def in_place(finding: Finding) -> Element:
    return parts.notice(
        finding.severity,
        words.label(finding.kind).capitalize(),
        el("span", finding.detail),
        finding.token is not None and parts.link(f"Show token {finding.token:,}", address_of(finding)),
        el(".advice", finding.advice),
    )


def summary(run: str, groups: Sequence[FindingGroup], *, step: int | None = None, with_advice: bool = False) -> Element:
    def row(group: FindingGroup) -> Element:
        steps, example = group.steps, address_of(group.example)
        span = words.MISSING if not steps else f"{steps[0]}" if len(steps) == 1 else f"{steps[0]} to {steps[-1]}"
        return parts.row(
            parts.badge(group.severity),
            el("a.nowrap", words.label(group.kind), href=example, title="Open the latest example"),
            [
                el(
                    ".wide" if with_advice else ".clipped",
                    group.example.detail,
                    title=None if with_advice else group.advice,
                ),
                with_advice and el(".advice", group.advice),
            ],
            *([] if step is not None else [el("span.nowrap", span)]),
            parts.link(f"{group.count:,}", place.address("findings", run=run, kind=group.kind, step=step), "List them"),
            data_href=example,
            key=f"{group.kind} {group.severity} {group.signature}",
        )

    columns = ["Severity", "Finding", "Latest example", *[">Steps"] * (step is None), ">Count"]
    return parts.table(columns, map(row, groups))
