"""Reads the pieces of a bucket side by side, so that no reader waits for a request."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from seqio_vocabs.core.once import once
from seqio_vocabs.sources.source import Block

# How many pieces are opened ahead of their turn.
PIECES_AHEAD = 16


@once
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(2 * PIECES_AHEAD, "seqio_vocabs")


def one_ahead(blocks: Iterator[Block]) -> Iterator[Block]:
    """Starts on the first block now, and on each later one when the one before is taken."""

    def start() -> Future[Block | None]:
        return _pool(os.getpid()).submit(lambda: next(blocks, None))

    def rest(coming: Future[Block | None]) -> Iterator[Block]:
        while (block := coming.result()) is not None:
            coming = start()
            yield block

    return rest(start())
