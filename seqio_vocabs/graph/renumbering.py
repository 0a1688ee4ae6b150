"""From the ids of a tokenizer's file to those of a layout.

A model's tables are built once, with the file's ids. Each layout of the tokenizer renumbers what they give.
"""

import numpy as np

from seqio_vocabs.core.layout import IdMap
from seqio_vocabs.graph.resources import constant
from seqio_vocabs.graph.rows import Rows, take


class Renumbering:
    def __init__(self, layout: IdMap) -> None:
        self.source = layout.source
        new_ids = np.argsort(layout.order)
        self._new_ids = None if (new_ids == np.arange(layout.size)).all() else constant(new_ids)

    def __call__(self, ids: Rows) -> Rows:
        return ids if self._new_ids is None else Rows(take(self._new_ids, ids.values), ids.splits)
