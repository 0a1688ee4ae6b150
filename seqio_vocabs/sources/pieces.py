"""Cuts a host's share into the pieces that a shuffle orders, and reads a piece in blocks."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from seqio_vocabs.core import storage
from seqio_vocabs.sources import shares
from seqio_vocabs.sources.files import BLOCK_RECORDS, Files
from seqio_vocabs.sources.part import Part
from seqio_vocabs.sources.source import Block
from seqio_vocabs.sources.streams import reading_data

BLOCKS_PER_BATCH = 4
_MAX_BATCH_BYTES = 8 << 20


class Pieces:
    """The parts lie end to end on a line, and a piece is a block's length of that line.

    Only a file of lines is cut where a piece ends. Any other part belongs to the piece in which it begins.
    """

    def __init__(self, source: Files, parts: Sequence[Part], joins_small_parts: bool, is_share: bool = False) -> None:
        self._source, self._parts, self._block = source, parts, shares.BLOCK_BYTES
        with reading_data():
            storage.take_checksums_if_small(list({part.file for part in parts}))
        longest = max((part.length for part in parts if _can_cut(part)), default=0)
        if is_share and self._block // 2 < longest < self._block and storage.is_remote(parts[0].path):
            # A host's blocks are all this long. A piece that reached from one into the next would take two requests.
            self._block = longest
        lengths = [self._length(part) for part in parts]
        if not joins_small_parts:
            lengths = [-(-length // self._block) * self._block for length in lengths]
        self._starts = list(itertools.accumulate(lengths, initial=0))
        self.count = -(-self._starts[-1] // self._block)
        self.blocks_per_batch = BLOCKS_PER_BATCH
        typical = sum(part.length for part in parts) // max(self.count, 1)
        if not joins_small_parts and typical < self._block // 4:
            # Small files make small blocks, so more of them go into a batch.
            self.blocks_per_batch = BLOCKS_PER_BATCH * self._block // min(max(typical, 4096), self._block)

    def _length(self, part: Part) -> int:
        if _can_cut(part):
            return part.length
        return min(max(shares.text_bytes(part) // part.turn.readers, 1), self._block)

    def has_bounded_batches(self) -> bool:
        """Not so where a few large files lie among many small ones: a batch of many blocks could hold only theirs."""
        blocks: list[int] = []
        for part in self._parts:
            # Some text compresses twice as well as is usual.
            whole, rest = divmod(part.length if part.is_lines else 2 * shares.text_bytes(part), self._block)
            blocks += [self._block] * min(whole, self.blocks_per_batch) + [rest]
        return sum(heapq.nlargest(self.blocks_per_batch, blocks)) <= _MAX_BATCH_BYTES

    def _parts_of(self, piece: int) -> Iterator[Part]:
        low, high = piece * self._block, (piece + 1) * self._block
        for index in range(bisect.bisect_right(self._starts, low) - 1, len(self._parts)):
            part, start = self._parts[index], self._starts[index]
            if start >= high:
                return
            if not _can_cut(part):
                yield from [part] if start >= low else ()
            elif (cut := part.cut(low - start, high - start)).length > 0:
                yield cut

    def blocks(self, piece: int) -> Iterator[Block]:
        """No block comes out of a file that has changed since it was listed."""
        parts = list(self._parts_of(piece))
        with reading_data():
            yield from map(
                self._source.as_block, storage.read_unchanged((x.file for x in parts), lambda: self._read(parts))
            )

    def _read(self, parts: list[Part]) -> Iterator[Sequence[Sequence[Any]]]:
        source = self._source
        are_lines = all(part.is_lines for part in parts)
        read = source.plain_columns
        found = list(filter(None, storage.side_by_side(read, parts, parts[0].path))) if parts and are_lines else []
        if parts and len(found) == len(parts):
            columns = [list(itertools.chain(*column)) for column in zip(*found, strict=True)]
            for first in range(0, len(columns[0]), BLOCK_RECORDS):
                yield [column[first : first + BLOCK_RECORDS] for column in columns]
            return
        rows = (row for part in parts for row in source.rows(part, source.tally))
        # A piece of lines is one block long already, unless the user's steps make more of it.
        yield from source.in_blocks(rows, math.inf if are_lines and not source.selection.preprocess else self._block)


def _can_cut(part: Part) -> bool:
    return part.is_lines and part.turn.readers == 1
