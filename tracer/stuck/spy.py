"""Reads a frozen process's stack from outside, with py-spy if it is installed and the system allows it."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollscope.tracer.format.status import Blockage
from rollscope.tracer.stuck.stacks import format_places

# A function with a variable of this name is running that span's call or rollout.
SPAN_ARGUMENT = "rollscope_span_id"
PR_SET_PTRACER = 0x59616D61


def allow_looks_from(pid: int) -> None:
    """Ubuntu lets only ancestors read a process, unless it names another. This covers that one's children too."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


class SpyError(Exception):
    """Why a process could not be read."""


def read_threads(pid: int) -> list[Any]:
    """py-spy's account of each thread of a process. It never pauses the process."""
    spy = shutil.which("py-spy", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]))
    if spy is None:
        raise SpyError("py-spy is not installed")
    command = [spy, "dump", "--pid", str(pid), "--nonblocking", "--json", "--locals", "--full-filenames"]
    try:
        return list(json.loads(subprocess.run(command, capture_output=True, timeout=10, check=True).stdout))
    except (OSError, ValueError, subprocess.SubprocessError):
        raise SpyError("py-spy could not read it, as in a container without SYS_PTRACE") from None


def stack_of(thread: Any) -> list[str]:
    return format_places((frame["filename"], frame["line"], frame["name"]) for frame in reversed(thread["frames"]))


def look_into(pid: int) -> Blockage | None:
    """The stack of the thread that holds the GIL. A process that was stopped while idle has none."""
    try:
        threads = read_threads(pid)
    except SpyError:
        return None
    holder: Any = next((thread for thread in threads if thread["owns_gil"] and thread["active"]), {"frames": []})
    # Of the locals that py-spy prints, only the span id is kept.
    variables = (item for frame in holder["frames"] for item in frame["locals"] or ())
    spans = (item["repr"] for item in variables if item["name"] == SPAN_ARGUMENT)
    return Blockage(0, stack_of(holder), next((span.strip('"') for span in spans if span), None))
