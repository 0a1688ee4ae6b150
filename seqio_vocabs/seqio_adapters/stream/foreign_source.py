"""Any `seqio.DataSource` as a source."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import seqio
import tensorflow as tf

from seqio_vocabs.core import ragged, storage
from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.core.identity import comparing, describing
from seqio_vocabs.core.identity.code import names_in
from seqio_vocabs.core.identity.declared import SEQIO_SOURCE_ATTRIBUTES
from seqio_vocabs.core.once import lazy, once
from seqio_vocabs.core.ragged import Block
from seqio_vocabs.seqio_adapters.stream import foreign_records, hosts
from seqio_vocabs.seqio_adapters.stream.batches import EXAMPLES_PER_BATCH, Dataset, map_batches, no_autograph
from seqio_vocabs.seqio_adapters.stream.bounding import bounded_batches
from seqio_vocabs.seqio_adapters.stream.columns import flat_tensors, map_in_python
from seqio_vocabs.seqio_adapters.stream.epochs import shuffle_each_epoch
from seqio_vocabs.seqio_adapters.stream.reading import Read, StreamSource
from seqio_vocabs.seqio_adapters.stream.saved_iterators import Mark, mark
from seqio_vocabs.sources import contents, turns
from seqio_vocabs.sources.selection import Record, Selection
from seqio_vocabs.sources.source import Tally
from seqio_vocabs.sources.streams import reading_data, unreadable

BATCH_BYTES = 4 << 20
_DIGESTED_RECORDS = 100
# The attributes of SeqIO's sources that no cache depends on, but that registering a Task again compares.
_ASIDE = (
    "_splits _num_input_examples _caching_permitted _performs_internal_shuffling _split_to_filepattern "
    "_file_shuffle_buffer_size _cycle_length _block_length"
)


class ForeignSource(StreamSource):
    def __init__(
        self, source: seqio.DataSource, selection: Selection, name: str, skip_bad_records: bool = False
    ) -> None:
        super().__init__(selection)
        self._source, self._name, self._skips = source, name, skip_bad_records

    @property
    def data_source(self) -> seqio.DataSource:
        return self._source

    @property
    def splits(self) -> Sequence[str]:
        return self._source.splits

    def identity(self) -> describing.Description:
        names = {str(split): self.names(split) for split in self.splits}
        return describing.Description(
            describing.describe_plainly({"names": names, **{n: getattr(self._source, n, None) for n in _ASIDE.split()}})
        )

    def names(self, split: str) -> list[Any]:
        if isinstance(self._source, seqio.TfdsDataSource):  # A version of a dataset is the same in every folder.
            loader = self._source.tfds_dataset
            return [f"TFDS {loader.get_split_params(split)[0]} {loader._map_split(split)}"]
        return [re.sub(r" at 0x[0-9a-f]+", "", str(self._source))]

    def read_settings(self) -> dict[str, Any]:
        return {"skip_bad_records": True} if self._skips else {}

    def code(self) -> describing.Description:
        found = describing.describe(_code_of(self._source, "source"))
        if _is_seqios(type(self._source)):
            found.settings["source"] = comparing.marked(found.settings["source"], is_library_object=True)
        return found

    def first_records_digest(self, split: str) -> str | None:
        if self.files_of(self.list_parts(split)):
            return None
        batches = self._in_order(split).take(_DIGESTED_RECORDS).ragged_batch(1)
        tensors = (t for batch in batches for leaf in tf.nest.flatten(batch) for t in flat_tensors(leaf))
        return comparing.digest([comparing.digest(tf.io.serialize_tensor(tensor).numpy()) for tensor in tensors])

    def list_parts(self, split: str) -> list[Any]:
        return self._absolute(self._source.list_shards(split))

    def _absolute(self, parts: Sequence[Any]) -> list[Any]:
        return list(map(storage.absolute, parts) if isinstance(self._source, seqio.FileDataSource) else parts)

    def files_of(self, parts: Sequence[Any]) -> list[storage.FileInfo]:
        are_files = isinstance(self._source, seqio.FileDataSource) or (
            isinstance(self._source, seqio.TfdsDataSource) and all(map(storage.exists, parts))
        )
        try:
            paths = list(map(storage.absolute, parts)) if are_files else []
            # Asking again for one that is gone raises its error.
            return [file or storage.stat(path) for path, file in zip(paths, storage.stat_all(paths), strict=True)]
        except OSError as error:
            raise unreadable(error.filename or f"the files of Task {self._name}", error) from None

    def count_shards(self, parts: Sequence[Any], at_least: int | None) -> int:
        return max(len(parts), at_least or 1) if self._source.supports_arbitrary_sharding else len(parts)

    def shard_in_order(
        self, split: str, parts: Sequence[Any], index: int, count: int, seed: int | None = None
    ) -> Dataset:
        if self.list_parts(split) != list(parts):
            raise DataError(
                f"a worker finds other files for the split {split!r} than the launcher did.",
                "Give the source absolute paths that every worker can read.",
            )
        shard = seqio.ShardInfo(index, count) if count > 1 else None
        return self._source.get_dataset(split=split, shuffle=False, seed=seed, shard_info=shard)

    def read_chunks(self, split: str, parts: Sequence[Any], index: int, count: int, tally: Tally) -> Iterator[Block]:
        for batch in self.select(self.shard_in_order(split, parts, index, count), tally=tally):
            yield {name: [tensor.numpy() for tensor in flat_tensors(column)] for name, column in batch.items()}

    def records(self, split: str) -> Iterator[Any]:
        for batch in self._in_order(split).ragged_batch(1):
            block = {n: [t.numpy() for t in flat_tensors(x)] for n, x in foreign_records.leaves(batch).items()}
            yield from foreign_records.records_of(block)

    def outline(self) -> Iterator[Record]:
        # Opening a TFDS source may download it, which registering must not.
        if isinstance(self._source, seqio.TfdsDataSource):
            return
        if self.selection.preprocess or self.selection.needs_origin:
            yield from super().outline()
        elif isinstance(spec := self._in_order(self.splits[0]).element_spec, Mapping):
            yield tf.nest.map_structure(foreign_records.stand_in, dict(spec))

    def place_of(self, origin: bytes) -> str:
        return f"Task {self._name}, the record {origin.decode(errors='replace').rpartition('#')[0]}"

    def reject(self, origin: bytes, error: BadRecordError, tally: Tally) -> None:
        if not self._skips:
            hint = f"{error.hint} To leave such records out, set skip_bad_records.".lstrip()
            raise DataError(f"{self.place_of(origin)}: {error.cause}", hint, error.options) from error.__cause__
        tally.skipped.add(origin)

    def _in_order(self, split: str) -> Dataset:
        return foreign_records.dense(self._source.get_dataset(split=split, shuffle=False))

    def batches(self, read: Read) -> Dataset:
        if tf.executing_eagerly():
            self.check_steps(is_for_cache=False)
        files = self.files_of(self.list_parts(read.split)) if self._is_plain_files else []
        records, restores_without_settings = self._share(read, files)
        if read.is_endless and read.hosts > 1 and tf.executing_eagerly():
            probe, _ = self._share(Read(read.split, shard_info=read.shard_info, rules=read.rules), files)
            if next(iter(probe), None) is None:
                raise hosts.too_few_records(f"Task {self._name}", read.hosts)
        is_light = not read.rules.shares_fairly or (bool(files) and sum(file.size for file in files) <= BATCH_BYTES)
        stored_settings = once(lambda: {"part": "source", **self._settings_of(read.split, files)})
        # No op tells a file's size or time, and a callback wouldn't run on tf.data service. So the iterator checks.
        storage.take_checksums_if_small(files)
        source_mark = Mark(
            f"Task {self._name}",
            stored_settings,
            restores_without_settings and is_light,
            check=lambda: _check_unchanged(files),
        )
        return mark(self.select(records, is_light), source_mark)

    def _settings_of(self, split: str, files: list[storage.FileInfo]) -> dict[str, Any]:
        files = files or self.files_of(self.list_parts(split))
        # A source may give its records in another order each time, so they can't stand for it here.
        return contents.settings_of(files) if files else {"the source": self.names(split)[0]}

    @lazy
    def _is_plain_files(self) -> bool:
        return type(self._source).get_dataset is seqio.FileDataSource.get_dataset

    def _share(self, read: Read, files: list[storage.FileInfo]) -> tuple[Dataset, bool]:
        """A host's records, and whether they are the same under all the rules."""
        source, split, shard = self._source, read.split, read.shard_info
        if shard and not source.supports_arbitrary_sharding and len(source.list_shards(split)) < read.hosts:
            # Hosts that take turns at one stream must see it in the same order, which only a seed makes sure of.
            whole = Read(split, read.shuffle and read.seed is not None, read.seed)
            return self._share(whole, files)[0].shard(read.hosts, read.host), True
        if not files:
            return source.get_dataset(split=split, shuffle=read.shuffle, seed=read.seed, shard_info=shard), True
        # As `FileDataSource.get_dataset` does it, but for the shares and the shuffle that can be restored.
        is_dealt = read.hosts > 1 and read.rules.shares_fairly
        if is_dealt:
            dealt = turns.deal(files[0].path, [file.size for file in files], [None] * len(files), read.host, read.hosts)
            paths = hosts.paths_and_turns({files[index].path: turn for index, turn in dealt.items()})
        else:
            paths = Dataset.from_tensor_slices([file.path for file in files])
            paths = paths.shard(read.hosts, read.host) if shard else paths
        if read.shuffle:
            paths = shuffle_each_epoch(paths, source._file_shuffle_buffer_size or len(files), read.seed)

        def read_turn(path: tf.Tensor, turn: tf.Tensor) -> Dataset:
            return no_autograph(hosts.pick)(source._reader(path), turn)

        reader = read_turn if is_dealt else source._reader
        settings = {"cycle_length": source._cycle_length, "block_length": source._block_length}
        return paths.interleave(reader, num_parallel_calls=tf.data.AUTOTUNE, **settings), not is_dealt

    def select(self, records: Dataset, is_light: bool = False, tally: Tally | None = None) -> Dataset:
        """From single records to batches of the selection's columns. Only light records are batched by their number."""
        records = foreign_records.wanted(foreign_records.dense(records), self.selection, self._name)
        batches = (
            records.ragged_batch(EXAMPLES_PER_BATCH)
            if is_light
            else bounded_batches(records, EXAMPLES_PER_BATCH, BATCH_BYTES)
        )
        if foreign_records.stay_in_graph(records.element_spec, self.selection):
            return map_batches(batches, lambda batch: foreign_records.as_columns(batch, self.selection, self._name))

        def in_python(block: Block) -> Block:
            return self._selected(foreign_records.records_of(block), tally or self.tally)

        columns = self.columns
        return map_batches(batches, lambda batch: map_in_python(in_python, foreign_records.leaves(batch), columns))

    def _selected(self, records: Sequence[Record], tally: Tally) -> Block:
        rows = []
        for record in records:
            origin = foreign_records.origin_of(record, is_unique=self._skips)
            try:
                rows += self.rows_of(record, origin, tally)
            except BadRecordError as error:
                self.reject(origin, error, tally)
        values = zip(*rows, strict=True) if rows else itertools.repeat(())
        return {
            name: ragged.flatten(v, column) for (name, column), v in zip(self.columns.items(), values, strict=False)
        }


def _code_of(source: seqio.DataSource, path: str) -> dict[str, Any]:
    """By name, what decides a source's records: its class, its functions and their arguments."""
    code: dict[str, Any] = {path: type(source)}
    if not isinstance(source, seqio.TfdsDataSource):  # It has a version, and fills in its own state as it is used.
        # SeqIO's next version may give its sources more attributes, so of those only the declared ones count.
        bases = filter(_is_seqios, type(source).__mro__)
        of_seqio = {name for kind in bases for name in names_in(vars(kind).get("__init__"))}
        for name, value in vars(source).items():
            is_users = not _is_seqios(type(source)) and name not in of_seqio
            if is_users or name in SEQIO_SOURCE_ATTRIBUTES:
                inner = f"{path}.{name.lstrip('_')}"
                code |= _code_of(value, inner) if isinstance(value, seqio.DataSource) else {inner: value}
    return code


def _is_seqios(kind: type) -> bool:
    return kind.__module__ == seqio.DataSource.__module__


def _check_unchanged(files: Sequence[storage.FileInfo]) -> None:
    with reading_data():
        storage.side_by_side(storage.present_version, files, files[0].path if files else "")
