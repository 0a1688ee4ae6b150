"""Files as a `seqio.DataSource` that streams, shards, shuffles and can be checkpointed."""

import dataclasses
import glob
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import seqio
import tensorflow as tf
from absl import logging

from seqio_vocabs.data import readers
from seqio_vocabs.data.batches import Dataset, to_examples
from seqio_vocabs.data.blocks import read_batches
from seqio_vocabs.data.readers import Part, Reading
from seqio_vocabs.data.records import BadRecord, extract
from seqio_vocabs.errors import DataError
from seqio_vocabs.storage import absolute

Patterns = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# The size of the shards that `list_shards` offers to a caching job.
_SHARD_BYTES = 64 << 20
_LOGGED_SKIPS = 10


class FileSource(seqio.DataSource):
    def __init__(
        self,
        patterns: Mapping[str, Patterns],
        reading: Reading,
        format: str | None,
        skip_bad_records: bool,
        num_input_examples: Mapping[str, int] | None = None,
    ) -> None:
        if format not in (None, *readers.READERS):
            raise DataError(f"There is no format {format!r}. Pass one of {', '.join(readers.READERS)}.")
        if reading.delimiter is not None and len(reading.delimiter) != 1:
            raise DataError(f"The delimiter {reading.delimiter!r} isn't one character. Pass one, such as ';'.")
        self.given_patterns = {
            split: [os.fspath(p) for p in ([given] if isinstance(given, str | os.PathLike) else given)]
            for split, given in patterns.items()
        }
        self.patterns = {split: list(map(absolute, given)) for split, given in self.given_patterns.items()}
        self.reading, self.format, self.skip_bad_records = reading, format, skip_bad_records
        # By place, so that reading a record again in another epoch doesn't count it again.
        self.skipped: set[tuple[str, int]] = set()
        super().__init__(splits=patterns, num_input_examples=num_input_examples)

    def __repr__(self) -> str:
        return f"FileSource({self.given_patterns})"

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def files(self, split: str) -> list[Part]:
        if split not in self.patterns:
            raise DataError(f"There is no split {split!r}, only {', '.join(self.patterns)}. Add it to the source.")
        files = {}
        for pattern in self.patterns[split]:
            for path in _expand(pattern):
                size = tf.io.gfile.stat(path).length
                files[path] = Part(path, self.format or readers.format_of(path), size, 0, size)
        if not files:
            raise DataError(f"The split {split!r} names no file. Give it a file pattern.")
        return list(files.values())

    def list_shards(self, split: str) -> Sequence[str]:
        return [f"{split} {index}" for index in range(self.count_shards(self.files(split)))]

    @staticmethod
    def count_shards(files: Sequence[Part], at_least: int = 1) -> int:
        """A number of shards for which no file has to be read twice."""
        streams = sum(not readers.has_random_access(file.path, file.format) for file in files)
        by_size = max(at_least, -(-sum(file.size for file in files) // _SHARD_BYTES))
        return min(streams, by_size) if streams else by_size

    def first_record(self, split: str) -> Any:
        for file in self.files(split):
            for _, parse in readers.READERS[file.format](file, self.reading):
                return parse()
        return None

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **_: Any,
    ) -> Dataset:
        files = self.files(split)
        # The commonest mistakes show in the first record, and an error is plainer here than out of tf.data.
        if next(itertools.chain.from_iterable(map(self.records, files)), None) is None:
            raise DataError(
                f"{', '.join(self.given_patterns[split])} holds no record that can be used. Check the files."
            )
        return to_examples(self.batches(share(files, shard_info or seqio.ShardInfo(0, 1)), shuffle, seed))

    def batches(self, parts: Sequence[Part], shuffle: bool = False, seed: int | None = None) -> Dataset:
        return read_batches(parts, self.reading, self.records, shuffle, seed)

    def records(self, part: Part) -> Iterator[list[Any]]:
        entries = readers.READERS[part.format](part, self.reading)
        for place, parse in itertools.islice(entries, part.first, None, part.step):
            try:
                values = extract(parse(), self.reading.fields)
                if self.reading.check:
                    self.reading.check(*values)
                yield values
            except BadRecord as error:
                if not self.skip_bad_records:
                    where = readers.describe_place(part, place)
                    raise DataError(f"{where}: {error} To leave such records out, set skip_bad_records.") from None
                if len(self.skipped) < _LOGGED_SKIPS and (part.path, place) not in self.skipped:
                    logging.warning("Skipped %s: %s", readers.describe_place(part, place), error)
                self.skipped.add((part.path, place))


def _expand(pattern: str) -> list[str]:
    """The files that a pattern matches, in which `**` stands for any folders; or all those under a folder."""
    try:
        if tf.io.gfile.isdir(pattern):
            paths = [os.path.join(folder, name) for folder, names in _walk(pattern) for name in names]
        elif "/**/" in pattern:
            top, _, rest = pattern.partition("/**/")
            if "**" in rest:
                raise DataError(f"{pattern} has ** twice. Keep one, or list several patterns.")
            tops = filter(tf.io.gfile.isdir, tf.io.gfile.glob(top))
            folders = [folder for top in tops for folder, _ in _walk(top)]
            paths = [path for folder in folders for path in tf.io.gfile.glob(os.path.join(glob.escape(folder), rest))]
        else:
            paths = [pattern] if tf.io.gfile.exists(pattern) else tf.io.gfile.glob(pattern)
    except tf.errors.NotFoundError:
        paths = []
    except tf.errors.OpError as error:
        raise DataError(f"Can't list {pattern}: {error.message}. Check the path and its permissions.") from None
    files = sorted(path for path in paths if not tf.io.gfile.isdir(path))
    if not files:
        raise DataError(f"No file matches {pattern}. Check the path; a relative one starts at {os.getcwd()}.")
    return files


def _walk(folder: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its entries, but for hidden ones and markers such as _SUCCESS."""
    names = [name.rstrip("/") for name in tf.io.gfile.listdir(folder) if not name.startswith((".", "_"))]
    yield folder, names
    for inner in filter(tf.io.gfile.isdir, (os.path.join(folder, name) for name in names)):
        yield from _walk(inner)


def share(files: Sequence[Part], shard: seqio.ShardInfo) -> list[Part]:
    """One shard's parts. The shards are disjoint, together whole, and in the files' order where that is possible."""
    is_seekable = [readers.has_random_access(file.path, file.format) for file in files]
    total = sum(file.size for file in itertools.compress(files, is_seekable))
    low, high = (total * index // shard.num_shards for index in (shard.index, shard.index + 1))
    streams = is_seekable.count(False)
    parts, offset, stream = [], 0, 0
    for file, seekable in zip(files, is_seekable, strict=True):
        if seekable:
            start, end = max(low - offset, 0), min(high - offset, file.size)
            parts += [dataclasses.replace(file, start=start, end=end)] if start < end else []
            offset += file.size
            continue
        if streams < shard.num_shards:
            parts.append(
                dataclasses.replace(file, first=(shard.index + stream) % shard.num_shards, step=shard.num_shards)
            )
        elif stream * shard.num_shards // streams == shard.index:
            parts.append(file)
        stream += 1
    return parts
