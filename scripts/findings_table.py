"""Writes the tables of docs/findings.md from the declared checks."""

import re
from pathlib import Path

from rollscope.queries.checks.catalogue import TOPICS

PAGE = Path(__file__).parent.parent / "docs" / "findings.md"
START, END = "<!-- Written by scripts/findings_table.py -->", "<!-- End of what is written -->"


def with_tables(page):
    tables = [
        f"### {title}\n\n| Kind | Severity | Meaning |\n|---|---|---|\n"
        + "".join(f"| `{check.kind}` | {check.severity} | {check.meaning} |\n" for check in checks)
        for title, checks in TOPICS.items()
    ]
    return re.sub(f"(?s){START}.*{END}", lambda _: "\n".join([START, *tables, END]), page)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
