"""Findings, as several pages show them."""

from collections.abc import Iterable, Sequence

from rollscope.dashboard.data import PATIENCE
from rollscope.dashboard.panels import live
from rollscope.dashboard.ui import components, formatting, markup, url_state
from rollscope.dashboard.ui.elements import Content, Element, el
from rollscope.queries import Store
from rollscope.queries.checks.coverage import audit_coverage
from rollscope.queries.checks.findings import SEVERITIES, Finding, FindingGroup
from rollscope.queries.checks.summary import run_findings
from rollscope.queries.reports.onsets import find_onset

DETAIL_CHARACTERS = 400


def address_of(finding: Finding) -> str:
    """The URL of its token, or else of its turn, group or step."""
    if finding.trajectory_id is not None and finding.token is not None:
        return url_state.tokens(finding.trajectory_id, finding.turn, finding.sequence, finding.token)
    if finding.trajectory_id is not None:
        return url_state.replay(finding.trajectory_id, finding.turn)
    if finding.group_id is not None:
        return url_state.group(finding.run, finding.step, False, finding.group_id)
    return url_state.step(finding.run, finding.step)


def detail(finding: Finding) -> str:
    """A tool's error can be a whole log, which the replay shows."""
    text = markup.plain(markup.pieces(finding.detail)).strip()
    return formatting.elide(" ".join(text.split()) if "\n" in text else text, DETAIL_CHARACTERS)


def in_place(finding: Finding) -> Element:
    return components.notice(
        finding.severity,
        formatting.label(finding.kind).capitalize(),
        el("span", detail(finding)),
        finding.token is not None and components.link(f"Show token {finding.token:,}", address_of(finding)),
        el(".advice", finding.advice),
    )


def of_run(store: Store, run: str) -> list[FindingGroup]:
    """The findings that belong to no step. Losses are left out, as the pages have a notice for them."""
    return [group for group in run_findings(store, run) if group.kind != "recorder_loss"]


def coverage(store: Store, run: str, step: int | None = None) -> Content:
    """How much of the trained tokens the audit could check, without which "no findings" means little."""
    found = audit_coverage(store, run, None if step is None else [step], patience=PATIENCE)
    live.redraw_while(not found.is_final)
    sentence = found.sentence and found.sentence + " Older steps are still being read." * (not found.is_final)
    return sentence and (el(".advice", sentence) if found.is_complete else components.notice("warning", sentence))


def rank(groups: Iterable[FindingGroup], steps: Sequence[int]) -> list[FindingGroup]:
    """Takes them as `combine` orders them. Within a severity, those that began during `steps` move to the front."""
    return sorted(
        groups, key=lambda group: (SEVERITIES.index(group.severity), find_onset(group.by_step, steps) is None)
    )


def summary(
    run: str,
    groups: Sequence[FindingGroup],
    *,
    run_steps: Sequence[int] = (),
    step: int | None = None,
    with_advice: bool = False,
) -> Element:
    def row(group: FindingGroup) -> Element:
        steps, example = group.steps, address_of(group.example)
        each = url_state.address("findings", run=run, kind=group.kind, signature=group.signature, step=step)
        span = formatting.MISSING if not steps else f"{steps[0]}" if len(steps) == 1 else f"{steps[0]} to {steps[-1]}"
        return components.row(
            components.badge(group.severity),
            el(
                ".row",
                el("a.nowrap", formatting.label(group.kind), href=example, title="Open the latest example"),
                components.onset(find_onset(group.by_step, run_steps)),
            ),
            [
                el(
                    ".wide" if with_advice else ".clipped",
                    detail(group.example),
                    title=None if with_advice else group.advice,
                ),
                with_advice and el(".advice", group.advice),
            ],
            *([] if step is not None else [el("span.nowrap", span)]),
            components.link(f"{group.count:,}", each, "List them"),
            data_href=example,
            key=f"{group.kind} {group.severity} {group.signature}",
        )

    columns = ["Severity", "Finding", "Latest example", *[">Steps"] * (step is None), ">Count"]
    return components.table(columns, map(row, groups))
