"""Which ids give text when decoded. One table serves Python, the graph and streaming."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from seqio_vocabs.engines.graph.resources import constant
from seqio_vocabs.once import lazy
from seqio_vocabs.rows import Rows, offsets, repeat, take
from seqio_vocabs.spec import Roles


class IdFilter:
    def __init__(self, tokens: Sequence[str | None], roles: Roles, skipped: Collection[int | None]) -> None:
        self._roles = roles
        # By id, the id to decode or -1. The last entry is for ids past the vocabulary.
        shown = [-1 if token is None else id for id, token in enumerate(tokens)]
        shown.append(-1 if roles.unk is None or roles.unk in skipped else roles.unk)
        self._shown = np.array(shown, np.int32)
        self._shown[[id for id in (roles.pad, roles.bos, roles.eos, *skipped) if id is not None]] = -1

    def shown(self, id: int) -> int:
        return -1 if id < 0 else int(self._shown[min(id, len(self._shown) - 1)])

    def ends_text(self, id: int, is_first: bool) -> bool:
        return id == self._roles.eos and not (is_first and id == self._roles.bos)

    def __call__(self, ids: Iterable[int], truncate_at_eos: bool) -> list[int]:
        kept = []
        for index, id in enumerate(ids):
            if truncate_at_eos and self.ends_text(id, index == 0):
                break
            if (shown := self.shown(id)) >= 0:
                kept.append(shown)
        return kept

    def in_graph(self, ids: Rows, truncate_at_eos: bool) -> Rows:
        values = tf.cast(ids.values, tf.int64)
        shown = take(self._table, tf.clip_by_value(values, 0, len(self._shown) - 1))
        keep = (values >= 0) & (shown >= 0)
        if truncate_at_eos and self._roles.eos is not None:
            is_eos = tf.equal(values, self._roles.eos)
            if self._roles.eos == self._roles.bos:
                is_eos &= ~ids.is_start()
            seen = offsets(tf.cast(is_eos, tf.int32))
            keep &= tf.equal(seen[1:], repeat(take(seen, ids.splits[:-1]), ids.lengths))
        return Rows(shown, ids.splits).keep(keep)

    @lazy
    def _table(self) -> tf.Tensor:
        return constant(self._shown)


def as_list(ids: Any) -> list[Any]:
    """Python numbers from a sequence, or from an array of NumPy, JAX, TensorFlow or PyTorch on any device."""
    if isinstance(ids, tf.RaggedTensor):
        return ids.to_list()
    ids = ids.numpy() if isinstance(ids, tf.Tensor) else ids
    return ids.tolist() if hasattr(ids, "tolist") else list(ids)
