"""TFRecord files and `tf.train.Example`, without TensorFlow."""

import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from seqio_vocabs.core.once import once

# A record's length, the checksum of that, and after the record its own checksum.
FRAME_BYTES = 16
_HEAD = struct.Struct("<QI")


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(records: Iterable[bytes]) -> bytes:
    parts: list[bytes] = []
    for record in records:
        length = len(record).to_bytes(8, "little")
        parts += length, _checksum(length).to_bytes(4, "little"), record, _checksum(record).to_bytes(4, "little")
    return b"".join(parts)


def read(stream: IO[bytes]) -> Iterator[bytes]:
    """Raises EOFError at a record that is cut off or damaged."""
    while head := stream.read(_HEAD.size):
        length, checksum = _HEAD.unpack(head.ljust(_HEAD.size, b"\0"))
        if len(head) < _HEAD.size or checksum != _checksum(head[:8]):
            raise EOFError("a record's length is wrong")
        record = stream.read(length)
        if len(record) < length or stream.read(4) != _checksum(record).to_bytes(4, "little"):
            raise EOFError("a record's checksum is wrong")
        yield record


@once
def _example_class() -> Any:
    """The message in a pool of its own, since TensorFlow's refuses a second definition of it."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def add(message: str, *fields: tuple[str, Any], repeated: bool = False) -> None:
        made = file.message_type.add(name=message)
        for number, (name, kind) in enumerate(fields, 1):
            typed: Any = {"type": field.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            made.field.add(name=name, number=number, label=label, **typed)

    for name, kind in ("Bytes", field.TYPE_BYTES), ("Floats", field.TYPE_FLOAT), ("Integers", field.TYPE_INT64):
        add(name, ("value", kind), repeated=True)
    add("Feature", ("bytes", "Bytes"), ("floats", "Floats"), ("integers", "Integers"))
    add("Entry", ("key", field.TYPE_STRING), ("feature", "Feature"))
    add("Features", ("entries", "Entry"), repeated=True)
    add("Example", ("features", "Features"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def parse_example(record: bytes) -> dict[str, Any]:
    """Each feature's values. Raises protobuf's DecodeError for anything but a `tf.train.Example`."""
    entries = _example_class().FromString(record).features.entries
    return {e.key: e.feature.integers.value or e.feature.floats.value or e.feature.bytes.value for e in entries}
