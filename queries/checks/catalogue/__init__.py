"""Every built-in check. Each module here is a topic, with its title as its docstring and a list called `CHECKS`."""

import importlib
import pkgutil
from collections import defaultdict

from rollscope.queries.checks.declaration import Check

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]

TOPICS: dict[str, list[Check]] = {str(module.__doc__).splitlines()[0].rstrip("."): module.CHECKS for module in _MODULES}
KINDS: dict[str, Check] = {check.kind: check for checks in TOPICS.values() for check in checks}
BY_QUERY: dict[str, list[Check]] = defaultdict(list)
for _check in KINDS.values():
    if _check.is_sql:
        BY_QUERY[_check.query].append(_check)
