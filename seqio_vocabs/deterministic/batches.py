"""An iterator over a deterministic dataset's batches."""

import collections
import json
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.identity import comparing
from seqio_vocabs.packing.features import Rows

STATE_VERSION = 1
# Several small batches are read at once, since each read has a fixed cost.
_TOKENS_AT_ONCE, _REMOTE_TOKENS_AT_ONCE = 1 << 19, 1 << 18
_READS_AHEAD, _REMOTE_READS_AHEAD = 2, 6


class Batches:
    def __init__(self, rows: Any, batch_size: int, shard_info: Any, step: int, tokens: int, is_remote: bool) -> None:
        """`tokens` is the size of this host's part of a batch."""
        self._rows, self._batch_size, self._shard_info = rows, int(batch_size), shard_info
        self._steps_at_once = min(max((_REMOTE_TOKENS_AT_ONCE if is_remote else _TOKENS_AT_ONCE) // tokens, 1), 256)
        self._ahead = _REMOTE_READS_AHEAD if is_remote else _READS_AHEAD
        self._pool = ThreadPoolExecutor(self._ahead, "seqio_vocabs")
        self._reads: collections.deque[Future[list[Rows]]] = collections.deque()
        self._go_to(step)

    def _go_to(self, step: int) -> None:
        if not isinstance(step, int | np.integer) or step < 0:
            raise DataError(f"There is no step {step!r}.", "Pass a whole number, 0 or more.")
        for read in self._reads:
            read.cancel()
        self._reads.clear()
        self._ready: collections.deque[Rows] = collections.deque()
        # The first read is of one step, which then comes at once.
        self.step, self._asked, self._growing = int(step), int(step), 1

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Rows:
        if not self._ready:
            self._ask(1)
            if not self._reads:
                raise StopIteration
            try:
                self._ready.extend(self._reads.popleft().result())
            except BaseException:
                self._go_to(self.step)  # Whoever goes on gets this step, and not a later one.
                raise
            self._ask(self._ahead)
        self.step += 1
        return self._ready.popleft()

    def _ask(self, reads: int) -> None:
        end = self._rows.count_steps(self._batch_size)
        while len(self._reads) < reads and (end is None or self._asked < end):
            count = self._growing if end is None else min(self._growing, end - self._asked)
            self._reads.append(
                self._pool.submit(self._rows.read_steps, self._asked, count, self._batch_size, self._shard_info)
            )
            self._asked, self._growing = self._asked + count, min(4 * self._growing, self._steps_at_once)

    def get_state(self) -> dict[str, Any]:
        """The next step, and digests of what has decided the batches. It is the same on every host, and fits JSON."""
        facts = self._rows.facts_at(self.step, self._batch_size)
        return {"format_version": STATE_VERSION, "step": self.step, "digest": comparing.as_json(facts)}

    def set_state(self, state: Mapping[str, Any] | str | bytes) -> None:
        saved = json.loads(state) if isinstance(state, str | bytes) else state
        if not isinstance(saved, Mapping) or not {"format_version", "step", "digest"} <= saved.keys():
            raise DataError(f"{state!r:.80} isn't a state of these batches.", "Pass what get_state() returned.")
        if saved["format_version"] > STATE_VERSION:
            raise DataError("This state was saved by a newer seqio-vocabs.", "Upgrade this one.")
        now = comparing.as_json(self._rows.facts_at(saved["step"], self._batch_size))
        if clauses := comparing.differences(saved["digest"], now):
            raise DataError(
                f"The saved state is of other data or settings: {comparing.listed(clauses)}.",
                "Put back what changed or, to go on with other batches, pass start_step.",
            )
        self._go_to(saved["step"])

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
