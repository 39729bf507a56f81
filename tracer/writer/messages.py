"""What travels on the socket between a recording process and its writer process. Records go through the ring.

The recording process sends an `Assignment`, and then large values and flushes in order. The writer process answers with
minus its pid when it is ready, and with each flush's number. The end of the stream is the end of the recording.
"""

import socket
import struct

import msgspec

from rollscope.tracer.bulk import BulkKind
from rollscope.tracer.format.status import WriterStatus

REPLY = struct.Struct("<q?")  # the number, and whether the run's folder is there
_SIZES = struct.Struct("<QQ")
# A program that has restored the default action of SIGPIPE must not die with its writer process.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Assignment(msgspec.Struct, tag=True):
    run: str
    writer: str
    status: WriterStatus
    segment_bytes: int
    seals: bool
    tokenizer: str | None = None  # a digest in tokenizers/
    secrets: tuple[str, ...] = ()


class Value(msgspec.Struct, tag=True):
    """Announces the bytes of a large value."""

    kind: BulkKind | None  # None if it could not be read
    numbers: list[int]  # of the placeholders that stand for it. The first is higher than that of any earlier value.
    step: int | None = None


class Flush(msgspec.Struct, tag=True):
    number: int
    last_placeholder: int


Message = Assignment | Value | Flush
_decode = msgspec.msgpack.Decoder(Message).decode


def placeholder_prefix(writer: str) -> str:
    """A placeholder is this and a number."""
    return f"pending-{writer}-"


def send(link: socket.socket, message: Message, data: bytes = b"") -> None:
    header = msgspec.msgpack.encode(message)
    link.sendall(_SIZES.pack(len(header), len(data)) + header, _NO_SIGNAL)
    if data:
        link.sendall(data, _NO_SIGNAL)


def receive(link: socket.socket) -> tuple[Message, bytes]:
    """Raises `EOFError` at the end of the stream."""
    header_size, data_size = _SIZES.unpack(_exactly(link, _SIZES.size))
    return _decode(_exactly(link, header_size)), _exactly(link, data_size)


def _exactly(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        try:
            more = link.recv(size - len(data), socket.MSG_WAITALL)
        except ConnectionResetError:
            more = b""
        if not more:
            raise EOFError
        data += more
    return data
