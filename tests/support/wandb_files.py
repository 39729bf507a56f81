"""Reads back what the wandb SDK wrote offline."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, struct.Struct("<IHB")
FULL, LAST = 1, 4


def offline_environment(folder):
    """Keeps the SDK off the network, and inside `folder`."""
    Path(folder).mkdir(exist_ok=True)
    places = {f"WANDB_{name}": str(folder) for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR")}
    return places | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}


def offline_runs(folder):
    """By name."""
    runs = [OfflineRun(file) for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"))]
    return {run.info.display_name: run for run in runs if run.info}


class OfflineRun:
    def __init__(self, file):
        self._files, records = file.parent / "files", list(_records(file.read_bytes()))
        self.info = next((record.run for record in records if record.HasField("run")), None)
        self.has_finished = any(record.HasField("exit") for record in records)
        self.alerts = [record.alert for record in records if record.HasField("alert")]
        self.metrics = [record.metric for record in records if record.HasField("metric")]
        self.history = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in records
            if record.HasField("history")
        ]

    def table(self, row, key):
        content = json.loads((self._files / row[f"{key}.path"]).read_text())
        return [dict(zip(content["columns"], values, strict=True)) for values in content["data"]]


def _records(data):
    """LevelDB's log format, after a header of seven bytes."""
    position, pieces = HEADER.size, b""
    while position + HEADER.size <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER.size:
            position += left
            continue
        _, length, kind = HEADER.unpack_from(data, position)
        position += HEADER.size + length
        pieces += data[position - length : position]
        if kind in (FULL, LAST) and position <= len(data):
            yield Record.FromString(pieces)
            pieces = b""
