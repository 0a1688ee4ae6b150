"""TFRecord and ArrayRecord files of `tf.train.Example`s."""

import functools
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from seqio_vocabs.core import storage, tfrecord
from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.sources.part import Entry, Part, ReadOptions
from seqio_vocabs.sources.readers.lines import parse_json
from seqio_vocabs.sources.records import text_or_bytes
from seqio_vocabs.sources.selection import Selection
from seqio_vocabs.sources.streams import damaged, open_stream, unreadable

_BATCH_BYTES = 1 << 20


def _parse_example(data: bytes, selection: Selection) -> dict[str, Any]:
    try:
        features = tfrecord.parse_example(data)
    except DecodeError:
        raise BadRecordError("not a tf.train.Example.", "Use a seqio.DataSource that parses it.") from None
    record = {}
    for name, stored in features.items():
        values = [text_or_bytes(value) if isinstance(value, bytes) else value for value in stored]
        # The format doesn't tell a value from a list of one. An objective that takes anything gets numbers as lists.
        kind = selection.fields.get(name)
        is_list = kind == "texts" or (kind == "any" and not isinstance(next(iter(values), ""), str | bytes))
        record[name] = values[0] if len(values) == 1 and not is_list else values
    return record


def _parse_either(data: bytes, selection: Selection) -> Any:
    return parse_json(data) if data.startswith(b"{") else _parse_example(data, selection)


def read_tfrecord(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    number = 0
    with open_stream(part.file) as stream:
        try:
            for number, data in enumerate(tfrecord.read(stream), 1):
                yield number, functools.partial(_parse_example, data, selection)
        except EOFError as error:
            raise DataError(
                f"{part.path}, record {number + 1}: cut off or damaged ({error}).", "Copy it again."
            ) from None


def read_array_record(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    """A record is a `tf.train.Example`, as TFDS and MaxText write them, or a JSON object."""
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError:
        raise DataError(f"{part.path} needs array_record.", "Install the extra: seqio-vocabs[array-record].") from None
    try:
        yield from _array_records(ArrayRecordReader(storage.on_disk(part.file)), part, selection)
    except OSError as error:
        raise unreadable(part.path, error) from None


def _array_records(reader: Any, part: Part, selection: Selection) -> Iterator[Entry]:
    try:
        if not reader.ok():
            reader.close()  # This raises the reason.
        count, done, step = reader.num_records(), 0, 1
        while done < count:
            records = reader.read(done, min(done + step, count))
            for number, data in enumerate(records, done + 1):
                yield number, functools.partial(_parse_either, data, selection)
            done += len(records)
            step = max(min(2 * step, len(records) * _BATCH_BYTES // max(sum(map(len, records)), 1)), 1)
        reader.close()
    except RuntimeError as error:
        raise damaged(part.path, error) from None
