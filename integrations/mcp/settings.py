"""The keys under `config:` in an MCP tool's entry."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from rollscope.integrations.errors import ConfigError


@dataclass(frozen=True)
class Settings:
    timeout: float = 120.0
    rate_limit: float | None = None
    burst: int = 1
    session: Literal["shared", "trajectory", "mcp_gym"] = "shared"
    max_retries: int = 3
    retry_safe: bool | tuple[str, ...] | None = None  # None leaves it to each tool's annotations

    @classmethod
    def parse(cls, config: Mapping[str, Any], where: str) -> Self:
        """Other keys are left alone, since a subclass may have its own, unless they look like a slip."""
        known = [field.name for field in fields(cls)]
        for key in config:
            if key not in known and (nearest := difflib.get_close_matches(str(key), known, n=1, cutoff=0.85)):
                raise ConfigError(f"{where}: config.{key} is not a setting. Did you mean {nearest[0]}?")

        values = {key: config[key] for key in known if config.get(key) is not None}
        for key, value in values.items():
            if key in _NUMBERS:
                values[key] = _number(value, *_NUMBERS[key], f"{where}: config.{key}")
        if values.get("session", "shared") not in ("shared", "trajectory", "mcp_gym"):
            raise ConfigError(
                f"{where}: config.session is {values['session']!r}. Choose shared, trajectory or mcp_gym."
            )
        if isinstance(safe := values.get("retry_safe"), list):
            values["retry_safe"] = tuple(map(str, safe))
        elif not isinstance(safe, bool | None):
            raise ConfigError(f"{where}: config.retry_safe is {safe!r}. Give true, false or a list of tool names.")
        return cls(**values)


_NUMBERS: dict[str, tuple[type[int] | type[float], float, str]] = {
    "timeout": (float, 1e-9, "a number of seconds above 0"),
    "rate_limit": (float, 1e-9, "a number of calls a second above 0, or leave it out for no limit"),
    "burst": (int, 1, "a whole number from 1"),
    "max_retries": (int, 0, "a whole number from 0"),
}


def _number(value: Any, kind: type[int] | type[float], least: float, expected: str, where: str) -> float:
    """Text is accepted, because `${oc.env:...}` always gives text."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not least <= number < math.inf or kind(number) != number:
        raise ConfigError(f"{where} is {value!r}. Give {expected}.")
    return kind(number)
