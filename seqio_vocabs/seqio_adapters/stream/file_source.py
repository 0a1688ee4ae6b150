"""Files as a `seqio.DataSource` that streams, shards, shuffles and can be checkpointed."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import seqio

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.once import once
from seqio_vocabs.migrations.streams import CHANGED
from seqio_vocabs.seqio_adapters.stream.batches import Dataset, to_examples
from seqio_vocabs.seqio_adapters.stream.blocks import batches_of_pieces
from seqio_vocabs.seqio_adapters.stream.hosts import too_few_records
from seqio_vocabs.seqio_adapters.stream.reading import Read, StreamSource
from seqio_vocabs.seqio_adapters.stream.saved_iterators import Mark, mark
from seqio_vocabs.sources import contents, shares
from seqio_vocabs.sources.files import Files, Patterns
from seqio_vocabs.sources.part import Part, ReadOptions
from seqio_vocabs.sources.pieces import Pieces
from seqio_vocabs.sources.selection import Selection
from seqio_vocabs.sources.source import Tally


class FileSource(Files, StreamSource, seqio.DataSource):
    def __init__(
        self,
        patterns: Mapping[str, Patterns],
        selection: Selection,
        options: ReadOptions,
        num_input_examples: Mapping[str, int] | None = None,
    ) -> None:
        Files.__init__(self, patterns, selection, options)
        seqio.DataSource.__init__(self, splits=self.patterns, num_input_examples=num_input_examples)

    @property
    def data_source(self) -> seqio.DataSource:
        return self

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> Sequence[str]:
        return [f"{split} {index}" for index in range(self.count_shards(self.list_parts(split), None, usual=1))]

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **_: Any,
    ) -> Dataset:
        return to_examples(self.batches(Read(split, shuffle, seed, shard_info)))

    def batches(self, read: Read) -> Dataset:
        files = self.list_parts(read.split)
        pieces, restores_without_settings = self.pieces(files, read)
        settings = once(lambda: {"part": "files", **self.settings_of(files)})
        reads_ahead = read.rules.shares_fairly and storage.is_remote(files[0].path)
        restores_without_settings &= not reads_ahead
        batches = batches_of_pieces(pieces, self.columns, read.shuffle, read.seed, reads_ahead)
        return mark(batches, Mark(", ".join(self.given_patterns[read.split]), settings, restores_without_settings))

    def settings_of(self, files: Sequence[Part]) -> dict[str, str]:
        """What a saved iterator knows the records by."""
        by_record = self.options.holdout and self.selection.preprocess and self.selection.is_corrected
        changes = {CHANGED: "all that a record yields is held out together"} if by_record else {}
        return contents.settings_of(self.files_of(files)) | changes

    def pieces(self, files: Sequence[Part], read: Read, joins_small_parts: bool = False) -> tuple[Pieces, bool]:
        """A host's share, and whether it is the same under all the rules."""
        name = ", ".join(self.given_patterns[read.split])
        self.check_steps(is_for_cache=False)
        # The commonest mistakes show in the first record, and an error is plainer here than out of tf.data.
        if not self._has_rows(files):
            raise DataError(f"{name} holds no record that can be used.", "Check the files, and any preprocess.")
        total = None
        if not read.rules.shares_fairly:
            parts = shares.contiguous_share(files, read.host, read.hosts)
        else:
            parts, total = shares.fair_share(files, read.host, read.hosts, self.count_records)
        if read.is_endless and read.hosts > 1 and ((total or read.hosts) < read.hosts or not self._has_rows(parts)):
            raise too_few_records(name, read.hosts)
        if not joins_small_parts and (not read.rules.shares_fairly or read.hosts == 1):
            pieces = Pieces(self, parts, joins_small_parts=False)
            if not read.rules.shares_fairly or pieces.has_bounded_batches():
                return pieces, True
        return Pieces(self, parts, joins_small_parts=True, is_share=read.hosts > 1), False

    def _has_rows(self, parts: Sequence[Part]) -> bool:
        tally = Tally(self.tally.skipped)
        return next(itertools.chain.from_iterable(self.rows(part, tally) for part in parts), None) is not None
