"""Checks that a filesystem can hold a run. Journals are read while they grow, and a rename seals each segment."""

import errno
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

MOUNT_TABLE = Path("/proc/self/mounts")
# These show a file that is still open to the machine that writes it and to no other, so no probe here could tell.
_BUCKET_MOUNTS = re.compile(r"gcsfuse|s3fs|mountpoint-s3|blobfuse2?|goofys|geesefs|ossfs|cosfs|rclone")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # That can pass, and recording counts what it loses meanwhile.


def unfit_reason(folder: Path) -> str | None:
    """Why no run can be kept in `folder`. It leaves nothing behind, and raises `OSError` if it cannot write."""
    if bucket := _bucket_mount(folder):
        return f"it is on a bucket mount ({bucket}), which stores a file only when it is closed"
    probe = Path(tempfile.mkdtemp(prefix=".probe-", dir=folder))
    try:
        return _probe(probe)
    finally:
        shutil.rmtree(probe, ignore_errors=True)


def _probe(folder: Path) -> str | None:
    journal, action = folder / "open" / "journal", "let a file be read while it is open"
    try:
        journal.parent.mkdir()
        with journal.open("ab", buffering=0) as file:
            if file.write(b"1") and journal.read_bytes() != b"1":
                return "its filesystem shows what is written to a file only once the file is closed"
        action = "rename a directory"
        journal.parent.rename(folder / "sealed")
    except OSError as error:
        if error.errno not in _NO_ROOM:
            return f"its filesystem does not {action} ({error.strerror})"
    return None


def _bucket_mount(folder: Path) -> str | None:
    folder, innermost = folder.resolve(), (-1, "")
    with suppress(OSError):  # Only Linux has the table.
        for line in MOUNT_TABLE.read_text(errors="surrogateescape").splitlines():
            source, escaped, kind = line.split(" ")[:3]
            mount = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped)
            if folder.is_relative_to(mount) and len(mount) >= innermost[0]:
                innermost = len(mount), source if kind == "fuse" else kind.removeprefix("fuse.")
    return innermost[1] if _BUCKET_MOUNTS.fullmatch(innermost[1]) else None
