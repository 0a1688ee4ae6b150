"""What a Task asks of its source or its cache, when it is read as a stream."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import seqio

from seqio_vocabs.cache.recipes.recipe import Recipe
from seqio_vocabs.migrations.streams import NEWEST, StreamRules
from seqio_vocabs.seqio_adapters.stream.batches import Dataset
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary
from seqio_vocabs.sources.source import Source


@dataclasses.dataclass(frozen=True)
class Read:
    split: str
    shuffle: bool = False
    seed: int | None = None
    shard_info: seqio.ShardInfo | None = None
    is_endless: bool = False
    rules: StreamRules = NEWEST

    @property
    def host(self) -> int:
        return self.shard_info.index if self.shard_info else 0

    @property
    def hosts(self) -> int:
        return self.shard_info.num_shards if self.shard_info else 1

    def settings(self, lengths: Mapping[str, Any] | None) -> dict[str, Any]:
        return {
            "the lengths": {name: np.asarray(length).tolist() for name, length in sorted((lengths or {}).items())},
            "the split": str(self.split),
            "the shard": f"host {self.host} of {self.hosts}",
            "shuffle": bool(self.shuffle),
            "seed": None if self.seed is None else int(self.seed),
        }


class StreamSource(Source):
    """A source that tf.data can read."""

    @property
    @abc.abstractmethod
    def data_source(self) -> seqio.DataSource:
        """What the Task shows as its `source`."""

    @abc.abstractmethod
    def batches(self, read: Read) -> Dataset:
        """One epoch of a host's share, with the selection's columns."""


# The recipe of a Task that SeqIO reads.
TaskRecipe = Recipe[StreamSource, TokenizerVocabulary]
