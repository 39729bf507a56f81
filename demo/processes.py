"""Starts the demo's processes, and makes sure that none outlives it."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

GRACE_SECONDS = 3.0


class Processes:
    """Each child leads a session of its own. All that it starts stays in that session, even once it is orphaned."""

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._children: list[subprocess.Popen[bytes]] = []

    def start(self, name: str, command: list[str], env: dict[str, str] | None = None) -> "subprocess.Popen[bytes]":
        with self.log(name).open("wb") as log:
            child = subprocess.Popen(
                command,
                env=env,
                cwd=self._logs,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._children.append(child)
        return child

    def log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def stop(self, *children: "subprocess.Popen[bytes]") -> None:
        sessions = {child.pid for child in children}
        number, deadline = signal.SIGTERM, time.monotonic() + GRACE_SECONDS
        signalled: set[tuple[int, int]] = set()
        while members := _members(sessions):  # Ray may start more while it is being stopped.
            for member in members:
                if (member.pid, number) not in signalled:
                    signalled.add((member.pid, number))
                    with suppress(psutil.NoSuchProcess):
                        member.send_signal(number)
            time.sleep(0.1)
            if time.monotonic() > deadline:
                number = signal.SIGKILL
        for child in children:
            child.wait()
            self._children.remove(child)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop(*self._children)


def wait_for_exit(pids: list[int], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while any(map(_is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)


def _members(sessions: set[int]) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) in sessions and _is_running(pid):
                members.append(psutil.Process(pid))
    return members


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
