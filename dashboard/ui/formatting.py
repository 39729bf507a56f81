"""Numbers and names as a page words them. What was not recorded is a dash, never 0."""

MISSING = "\N{EN DASH}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def number(value: float | None, *, signed: bool = False) -> str:
    if value is None:
        return MISSING
    sign = "+" if signed and value else ""
    return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.3g}"


def percent(share: float | None) -> str:
    if share is None:
        return MISSING
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 0.9995:
        return "<1 ms" if 0 < seconds < 0.001 else f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 20 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def step_name(step: int | None, validate: bool = False) -> str:
    if step is None:
        return "Validation" if validate else "No step"
    return f"Validation at step {step}" if validate else f"Step {step}"


def short_id(identifier: str | None) -> str:
    """A long random id is known by its start. A name that somebody chose may differ only at its end."""
    if identifier is None:
        return MISSING
    is_random = len(identifier) >= 32 and set(identifier) <= set("0123456789abcdef-")
    return identifier[:8] if is_random else identifier


def label(name: str) -> str:
    return name.replace("_", " ")
