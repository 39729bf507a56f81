"""Packs a run of `rollscope demo` into the archive that `rollscope demo --recorded` opens.

python scripts/pack_demo_run.py RUN

Run it where the demo ran. It replaces this machine's name and paths, and changes nothing else.
"""

import io
import re
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollscope.demo import recorded
from rollscope.tracer.format.parquet import write_parquet

ROOT = Path(__file__).parents[1]
KEPT = ("run.json", "configs/*", "tokenizers/*", "writers/*", "sealed/*/*")
LARGEST_BYTES = 2_000_000
_LEFT_OVER = re.compile(r"(?<![\w.~])/(?:home|root|tmp|Users|usr|var|opt|mnt|work)/[^\s\"]*")


def neutral(text: str, run: Path) -> str:
    for own, plain in {
        str(run): f"rollscope-runs/{recorded.NAME}",
        run.name: Path(recorded.NAME).name,
        str(run.parents[1]): "rollscope-runs",
        str(ROOT): "rollscope",
    }.items():
        text = text.replace(own, plain)
    text = re.sub(r"/[^\s\"]*/(?=site-packages/|lib/python3)", "", text)
    text = re.sub(r"/tmp/(rs\w+|ray)", "scratch", text)
    text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "localhost", text)
    if found := _LEFT_OVER.search(text):
        sys.exit(f"The run names {found[0]}, which this script does not know how to replace.")
    return text


def content_of(path: Path, run: Path) -> bytes:
    if path.parent.name == "tokenizers":
        return path.read_bytes()
    if path.suffix != ".parquet":
        return neutral(path.read_text(encoding="utf-8"), run).encode()
    table = pq.read_table(path)
    for index, field in enumerate(table.schema):
        if field.type == pa.string():
            texts = [text and neutral(text, run) for text in table[index].to_pylist()]
            table = table.set_column(index, field, pa.array(texts, field.type))
    with tempfile.TemporaryDirectory() as scratch:
        write_parquet(table, Path(scratch, path.name))
        return Path(scratch, path.name).read_bytes()


def main(run: Path) -> None:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for path in sorted(path for pattern in KEPT for path in run.glob(pattern)):
            content, entry = content_of(path, run), tarfile.TarInfo(str(path.relative_to(run)))
            entry.size, entry.mtime = len(content), int(path.stat().st_mtime)
            archive.addfile(entry, io.BytesIO(content))
    if packed.tell() > LARGEST_BYTES:
        sys.exit(f"The archive would have {packed.tell():,} bytes. Record fewer steps.")
    (ROOT / "demo" / recorded.ARCHIVE).write_bytes(packed.getvalue())


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
