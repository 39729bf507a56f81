"""Goes back to the rollouts: to spell out a phrase of which only the key is known, and to quote examples."""

import math
import re
from collections import defaultdict

import numpy as np

from rollscope.queries.explain.analysis.screening import Behaviour
from rollscope.queries.explain.analysis.table import Table
from rollscope.queries.explain.arrays import Array
from rollscope.queries.explain.features.behaviours import Name
from rollscope.queries.explain.features.phrases import locate
from rollscope.queries.explain.features.reading import Text, Transcript, read_transcripts
from rollscope.queries.explain.items import Example

READ_ROLLOUTS = 12  # for each behaviour
SHOWN_PAIRS = 3
AGREEMENT = 0.85  # A phrase is spelled out as far as this share of its rollouts go on alike.
MOSTLY = 0.55
LONGEST_PHRASE = 70
EXCERPT = 150  # characters on each side

_PIECE = re.compile(r" *(?:[^\W_]+|\S)")
_TEMPLATES = {
    "reply": "write {phrase}",
    "arguments": "call `{tool}` with {phrase}",
    "result": "get {phrase} from `{tool}`",
    "observation": "get {phrase} from the environment",
    "prompt": "have {phrase} in their prompt",
}


class Evidence:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._transcripts: dict[int, Transcript] = {}
        self._wanted: set[int] = set()
        self._is_open = np.zeros(len(table.columns), bool)

    def choose(self, rows: Array) -> list[int]:
        """Some of these rollouts, of different groups and few steps. They are read with the next that is needed."""
        table = self._table
        found = np.flatnonzero(rows)
        found = found[np.diff(table.group[found], prepend=-1) > 0]
        counts = np.minimum(np.bincount(table.column_of[found], minlength=len(table.columns)), READ_ROLLOUTS // 2)
        worth = (counts * (1 + self._is_open) + np.linspace(0, 0.5, len(counts))) * np.where(table.has_text, 1, 0.01)
        chosen = found[np.argsort(-worth[table.column_of[found]], kind="stable")][:READ_ROLLOUTS].tolist()
        self._is_open[table.column_of[chosen]] = True
        self._wanted.update(chosen)
        return list(chosen)

    def pair(self, has: Array, columns: Array) -> tuple[list[int], list[int]]:
        """Rollouts with a behaviour, and for comparison others of the same groups, or else of the same prompts."""
        table, inside = self._table, self._table.rows_of(columns)
        is_mixed = (np.bincount(table.group, ~has) > 0)[table.group]
        options = (has & inside & is_mixed, has & inside, has)
        chosen = self.choose(next((rows for rows in options if rows.sum() >= READ_ROLLOUTS), has))
        alike = (~has & np.isin(keys, keys[chosen]) for keys in (table.group, table.prompt))
        others = self.choose(next((rows for rows in alike if rows.any()), ~has))
        order = {table.group[row]: place for place, row in enumerate(chosen)}
        return chosen, sorted(others, key=lambda row: order.get(table.group[row], len(order)))

    def transcript(self, row: int) -> Transcript:
        if row not in self._transcripts:
            table, by_part = self._table, defaultdict(list)
            for each in (self._wanted | {row}) - self._transcripts.keys():
                by_part[table.columns[table.column_of[each]].part].append(each)
            for number, rows in by_part.items():
                part, steps = table.parts[number], {table.step(table.column_of[each]) for each in rows}
                found = read_transcripts(part.store, part.run, steps, [table.ids[each] for each in rows])
                self._transcripts |= {each: found[table.ids[each]] for each in rows}
        return self._transcripts[row]

    def spell(self, behaviour: Behaviour, rows: list[int]) -> None:
        """Give a phrase its words, from rollouts that have it."""
        if not behaviour.is_phrase or behaviour.name.words:
            return
        assert behaviour.key is not None
        family, transcripts = behaviour.name.family, [self.transcript(row) for row in rows]
        found = (list(locate([behaviour.key, *behaviour.aliases], each.texts)) for each in transcripts)
        spellings: list[tuple[str, Text]] = []
        typical: list[str] = []
        for core, text in next(filter(None, found), []):
            if not any(core.lower() in known.lower() for known, _ in spellings):
                bodies = ["\n".join(own.text for own in each.texts if own[:2] == text[:2]) for each in transcripts]
                spellings.append((_widened(core, bodies, AGREEMENT), text))
                typical.append(_widened(core, bodies, MOSTLY))
        quoted, tool = "a phrase that is no longer on record", ""
        if spellings:
            behaviour.phrase, text = max(spellings, key=lambda spelling: len(spelling[0]))
            behaviour.typical = max(typical, key=len)
            shown, tool = " ".join(behaviour.phrase.split()), text.tool
            quoted = f"the token ids {shown}" if text.is_ids else f'"{shown}"'
            if len(behaviour.typical) > len(behaviour.phrase) + 5 and not text.is_ids:
                quoted += f' (mostly as "{" ".join(behaviour.typical.split())}")'
        behaviour.name = Name(family, _TEMPLATES[family].format(phrase=quoted, tool=tool), tool)

    def examples(self, behaviour: Behaviour | None, chosen: list[int], others: list[int]) -> list[Example]:
        found = [self._example(behaviour, row, has_it=True) for row in chosen[:SHOWN_PAIRS]]
        return found + [self._example(behaviour, row, has_it=False) for row in others[:SHOWN_PAIRS]]

    def _example(self, behaviour: Behaviour | None, row: int, *, has_it: bool) -> Example:
        table, transcript = self._table, self.transcript(row)
        name, phrase = (behaviour.name, behaviour.phrase) if behaviour else (Name("", ""), None)
        texts = [text for text in transcript.texts if text.channel == name.family and text.tool == name.tool]
        if has_it and phrase:
            texts = [text for text in texts if phrase.lower() in text.text.lower()]
        elif name.family in ("failure", "bad_call") and has_it:
            failed = [call for call in transcript.calls if call.status != "ok" and name.tool in ("", call.tool)]
            texts = [
                Text("", "", call.turn, f"{call.tool} {call.arguments}\n{call.error or call.status}") for call in failed
            ]
        elif name.tool and not texts:
            calls = [call for call in transcript.calls if call.tool == name.tool]
            texts = [Text("", "", call.turn, f"{call.tool} {call.arguments}\n{call.result or ''}") for call in calls]
        elif name.family == "reply":
            texts = []
        text = next(iter(texts or transcript.replies[-1:]), Text("", "", None, ""))
        at = text.text.lower().find(phrase.lower()) if phrase and has_it else -1
        start = max(at - EXCERPT, 0) if at >= 0 or texts else max(len(text.text) - 2 * EXCERPT, 0)
        stop = start + 2 * EXCERPT + len(phrase or "")
        excerpt = "…" * (start > 0) + text.text[start:stop].strip() + "…" * (stop < len(text.text))
        reward = None if math.isnan(table.reward[row]) else float(table.reward[row])
        step = table.step(table.column_of[row])
        return Example(table.ids[row], step, has_it, reward, text.turn, excerpt, phrase if at >= 0 else None)


def _widened(core: str, bodies: list[str], agreement: float) -> str:
    """The longest text around `core`, within a line, that this share of them have."""
    lowered = [body.lower() for body in bodies]
    needed = math.ceil(agreement * sum(core.lower() in body for body in lowered))
    found = [core]
    for body in bodies[:4] if needed >= 3 else []:
        for match in list(re.finditer(rf"(?<![^\W_]){re.escape(core)}|(?=\W){re.escape(core)}", body, re.IGNORECASE))[
            :3
        ]:
            start, stop = match.span()
            right = [piece.end() for piece in _PIECE.finditer(body[stop : stop + LONGEST_PHRASE].partition("\n")[0])]
            left = [
                piece.end()
                for piece in _PIECE.finditer(body[max(start - LONGEST_PHRASE, 0) : start][::-1].partition("\n")[0])
            ]
            wider = [(0, width) for width in right[:-1] + right[-1:] * (right[-1:] != [LONGEST_PHRASE])]
            for before, after in [(width, 0) for width in left if width < LONGEST_PHRASE // 2] + wider:
                a, b = min(start, match.start() - before), max(stop, match.end() + after)
                if b - a <= LONGEST_PHRASE and _count(body[a:b].lower(), lowered) >= needed:
                    start, stop = a, b
            found.append(body[start:stop])
    return max(found, key=len)


def _count(phrase: str, bodies: list[str]) -> int:
    """The bodies that have it, other than as part of a longer word."""
    whole = re.compile(r"(?<![^\W_])" * phrase[0].isalnum() + re.escape(phrase) + r"(?![^\W_])" * phrase[-1].isalnum())
    return sum(phrase in body and (not phrase.isascii() or bool(whole.search(body))) for body in bodies)
