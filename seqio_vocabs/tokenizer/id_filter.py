"""Which ids give text when decoded. One table serves Python, the graph and streaming."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.spec import Roles


class IdFilter:
    def __init__(self, tokens: Sequence[str | None], roles: Roles, skipped: Collection[int | None]) -> None:
        self.roles = roles
        # By id, the id to decode or -1. The last entry is for ids past the vocabulary.
        shown = [-1 if token is None else id for id, token in enumerate(tokens)]
        shown.append(-1 if roles.unk is None or roles.unk in skipped else roles.unk)
        self.table = np.array(shown, np.int32)
        self.table[[id for id in (roles.pad, roles.bos, roles.eos, *skipped) if id is not None]] = -1

    def shown(self, id: int) -> int:
        return -1 if id < 0 else int(self.table[min(id, len(self.table) - 1)])

    def ends_text(self, id: int, is_first: bool) -> bool:
        return id == self.roles.eos and not (is_first and id == self.roles.bos)

    def __call__(self, ids: Iterable[int], truncate_at_eos: bool) -> list[int]:
        kept = []
        for index, id in enumerate(ids):
            if truncate_at_eos and self.ends_text(id, index == 0):
                break
            if (shown := self.shown(id)) >= 0:
                kept.append(shown)
        return kept


def as_list(ids: Any) -> list[Any]:
    """Python numbers from a sequence, or from an array of NumPy, JAX, TensorFlow or PyTorch on any device."""
    if hasattr(ids, "to_list"):  # A ragged tensor.
        return ids.to_list()
    if not hasattr(ids, "tolist") and hasattr(ids, "numpy"):  # A dense one.
        ids = ids.numpy()
    return ids.tolist() if hasattr(ids, "tolist") else list(ids)
