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

# A function with an argument of this name is running that span's call.
SPAN_ARGUMENT = "rollscope_span_id"
PR_SET_PTRACER = 0x59616D61


def allow_looks_from(pid: int) -> None:
    """Ubuntu lets only ancestors read a process, unless it names another. This covers that one's children too."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


def look_into(pid: int) -> Blockage | None:
    """The stack of the thread that holds the GIL. A process that was stopped while idle has none."""
    spy = shutil.which("py-spy", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]))
    if spy is None:
        return None
    # --nonblocking never pauses the process. Of the locals that py-spy prints, only the span id is kept.
    command = [spy, "dump", "--pid", str(pid), "--nonblocking", "--json", "--locals", "--full-filenames"]
    try:
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=10, check=True).stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    frames: list[Any] = next((thread["frames"] for thread in threads if thread["owns_gil"] and thread["active"]), [])
    spans = (item["repr"] for frame in frames for item in frame["locals"] or () if item["name"] == SPAN_ARGUMENT)
    stack = format_places((frame["filename"], frame["line"], frame["name"]) for frame in reversed(frames))
    return Blockage(0, stack, next((span.strip('"') for span in spans if span), None))
