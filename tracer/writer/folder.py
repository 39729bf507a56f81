"""The run's folder as the writer process sees it: it may be deleted, or become read-only, in the middle of a job."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from rollscope.tracer.format.layout import RunDirectory, RunError
from rollscope.tracer.writer.messages import Assignment


class Folder:
    def __init__(self, assignment: Assignment) -> None:
        self.run = RunDirectory(Path(assignment.run))
        self.deletions = 0
        self.assets: dict[str, bytes] = {}  # by folder
        for folder, digest in (("tokenizers", assignment.tokenizer), ("configs", assignment.status.config)):
            if digest is not None:
                with suppress(OSError):
                    self.assets[folder] = self.run.asset(folder, digest).read_bytes()
        self._status_path = self.run.writer_status(assignment.writer)
        self._status_file: int | None = None
        self._lock = threading.Lock()

    def is_there(self) -> bool:
        """Another writer may have made the folder again already, which this one's missing status gives away."""
        try:
            self.run.manifest.stat()
            if self._status_file is not None:
                self._status_path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            pass  # It cannot be seen, which does not mean that it is gone.
        return True

    def restore(self) -> None:
        """Make the folder again if it is gone. Raises `OSError` if that fails."""
        with self._lock:
            if self.is_there():
                return
            try:
                RunDirectory.create(self.run.path)
            except RunError:
                raise OSError(0, "The run's folder is gone and cannot be made again") from None
            for folder, content in self.assets.items():
                self.run.store_asset(folder, content)
            self._keep_open(None)
            self.deletions += 1

    def publish_status(self, content: bytes) -> None:
        """In a folder that is read-only or full, it overwrites the last status, so that the losses are still told."""
        with self._lock, suppress(OSError):  # The next one says it all again.
            if not self.is_there():
                return
            try:
                self.run.publish(self._status_path, content)
                self._keep_open(os.open(self._status_path, os.O_WRONLY))
            except OSError:
                if self._status_file is not None:
                    os.pwrite(self._status_file, content.ljust(os.fstat(self._status_file).st_size), 0)

    def _keep_open(self, descriptor: int | None) -> None:
        previous, self._status_file = self._status_file, descriptor
        if previous is not None:
            os.close(previous)
