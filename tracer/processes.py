"""Starts the Python processes that rollscope needs beside the user's own."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

# numpy and Arrow would otherwise start a thread for each of a training node's cores.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def start_python(
    function: str,
    *arguments: str,
    detached: bool = False,
    niceness: int = 0,
    environment: Mapping[str, str] | None = None,
    **descriptors: Any,
) -> "subprocess.Popen[bytes]":
    """Call `function`, given as "module:name", in a new process that has `arguments` in `sys.argv`.

    It imports what this process does, and the terminal's Ctrl-C does not reach it. `descriptors` are `Popen`'s `stdin`,
    `stdout` and `pass_fds`. Ray kills a worker's children with it, so a `detached` process is nobody's child; what is
    returned is then the ended process that started it.
    """
    module, _, name = function.partition(":")
    detach = "os.fork() and os._exit(0); " if detached else ""
    source = f"import os; {detach}{f'os.nice({niceness}); ' if niceness else ''}from {module} import {name}; {name}()"
    path = os.pathsep.join(filter(None, map(str, sys.path)))  # Ray changes sys.path after Python has started.
    process = subprocess.Popen(
        [sys.executable, "-B", "-P", "-c", source, *arguments],
        env={**os.environ, "PYTHONPATH": path, **_ONE_THREAD, **(environment or {})},
        start_new_session=True,
        **descriptors,
    )
    if detached:
        process.wait()
    return process
