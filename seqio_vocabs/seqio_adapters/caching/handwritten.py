"""Caches a `seqio.Task` that someone wrote by hand, by running its steps up to its `CacheDatasetPlaceholder`."""

import dataclasses
import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from seqio_vocabs.cache.job.cacheable import Cacheable, Tokenized, add_counts, count_tokens
from seqio_vocabs.cache.recipes.finding import Contents
from seqio_vocabs.cache.recipes.shaping import Shaping
from seqio_vocabs.cache.store import draws, tokenizer
from seqio_vocabs.cache.store.manifest import Manifest
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity.comparing import Settings, as_json
from seqio_vocabs.objectives.base import LOSS_MASK
from seqio_vocabs.seqio_adapters.registering import handwritten
from seqio_vocabs.seqio_adapters.registering.guarding import contents_of_task, describe_steps, source_of
from seqio_vocabs.seqio_adapters.registering.steps import adds_eos
from seqio_vocabs.sources.source import Tally

_BATCH_BYTES = 1 << 20
# A Task's steps count as random if any of the first so many examples differs between two seeds.
_COMPARED_EXAMPLES = 256
_STORED = ("int32", "int64", "float32", "bool", "string")
# SeqIO keeps the next seed in a global while it builds a dataset.
_SEEDING = threading.Lock()


class FromTask(Cacheable):
    # SeqIO's own reader reads such a Task's cache, and relies on the job to have shuffled it.
    shuffles = True

    def __init__(self, task: seqio.Task) -> None:
        self._task, self.name, self.cache_name, self.source = task, task.name, task.name, source_of(task)

    def contents(self) -> Contents:
        return contents_of_task(self._task)

    def code(self) -> Settings:
        return as_json(describe_steps(self._task, all_steps=False).settings | self.source.code().settings)

    def shaping(self) -> Shaping | None:
        """How a reader makes examples of this cache, or None if it can't."""
        return handwritten.shaping_of(self._task, next(self._shards()).element_spec, self._last_step_encodes_all())

    def _last_step_encodes_all(self) -> bool:
        """Whether the last cached step is one of ours that adds EOS, and gets the inputs and targets as text."""
        task = self._task
        steps = list(task.preprocessors[: task._cache_step_idx])
        if not steps or not adds_eos(steps[-1]):
            return False
        parts = self.source.list_parts(split := self.source.splits[0])
        with _SEEDING:
            records = self.source.shard_in_order(split, parts, 0, self.source.count_shards(parts, None), 0)  # type: ignore[attr-defined]
            specs = task._preprocess_dataset(records, steps[:-1]).element_spec
        return all(specs[name].dtype == tf.string for name in ("inputs", "targets") if name in specs)

    def with_present_steps(self, manifest: Manifest) -> Manifest:
        if manifest.tokenizer is None:
            return manifest
        shaping = self.shaping()
        return dataclasses.replace(manifest, objective=as_json(shaping and shaping.as_json()))

    def for_readers(self, folder: str) -> dict[str, Any]:
        if not hasattr(self._task.output_features.get("targets"), "vocabulary"):
            return {}
        (summary, found), shaping = handwritten.tokenizer_of(self._task), self.shaping()
        copy = {"sha256": found and tokenizer.write(found, folder)}
        return {"tokenizer": summary | copy, "objective": shaping and shaping.as_json()}

    def _shards(self) -> Iterator[tf.data.Dataset]:
        """Those of the first split."""
        parts = self.source.list_parts(split := self.source.splits[0])
        count = self.source.count_shards(parts, None)
        return (self._examples(split, parts, index, count) for index in range(count))

    def _examples(self, split: str, parts: Sequence[Any], index: int, count: int) -> tf.data.Dataset:
        # The seed that SeqIO's own job gives a shard, so that random steps give the same there and here.
        seed = _seed_of(f"{self.name}shard{index}")
        with _SEEDING:
            records = self.source.shard_in_order(split, parts, index, count, seed)  # type: ignore[attr-defined]
            return self._task.preprocess_precache(records, seed=seed)

    def tokenize(self, chunk: Tokenized, tally: Tally) -> Iterator[Tokenized]:
        """The Task's own steps have done that while the chunk was read."""
        yield chunk

    def read_chunks(
        self, split: str, parts: Sequence[Any], index: int, count: int, tally: Tally
    ) -> Iterator[Tokenized]:
        dataset = self._examples(split, parts, index, count)
        features = {name: self._described(name, spec) for name, spec in dataset.element_spec.items()}
        batch, size = Tokenized([], features, {}, {}), 0
        flags = [name for name, spec in dataset.element_spec.items() if spec.dtype == tf.bool]
        for example in dataset.prefetch(2):
            # SeqIO stores these as integers, and protobuf 7 no longer takes a bool for one.
            example |= {name: tf.cast(example[name], tf.int64) for name in flags}
            batch.records.append(seqio.dict_to_tfexample(example).SerializeToString(deterministic=True))
            self._count(example, batch)
            if (size := size + len(batch.records[-1])) >= _BATCH_BYTES:
                yield batch
                batch, size = Tokenized([], features, {}, {}), 0
        yield batch

    def _described(self, name: str, spec: Any) -> dict[str, Any]:
        """As SeqIO's reader needs it: only a feature's first axis may vary, unless it is ragged."""
        shape = (
            spec.shape.as_list()
            if isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec) and spec.shape.rank is not None
            else None
        )
        is_ragged = isinstance(spec, tf.RaggedTensorSpec) and spec.ragged_rank
        if shape is None or (None in shape[1:] and not is_ragged) or spec.dtype.name not in _STORED:
            raise DataError(
                f"SeqIO's caches can't hold the feature {name!r}, which is {spec}.",
                f"Make it one of {', '.join(_STORED)}, with a fixed shape after its first axis, or ragged.",
            )
        return {"shape": [None, *shape[1:]] if shape else [], "dtype": spec.dtype.name}

    def _count(self, example: dict[str, Any], batch: Tokenized) -> None:
        copies = (x for name, x in example.items() if name.endswith("_pretokenized") and isinstance(x, tf.Tensor))
        texts = (x for x in copies if x.dtype == tf.string)
        text_bytes = sum(len(text) for x in texts for text in np.ravel(np.array(x.numpy(), object)))
        add_counts(batch.stats, {"examples": 1})
        add_counts(batch.totals, {"documents": 1, "text_bytes": text_bytes})
        for name, feature in self._task.output_features.items():
            if (
                isinstance(example.get(name), tf.Tensor)
                and example[name].dtype.is_integer
                and hasattr(feature, "vocabulary")
            ):
                ids = example[name].numpy().ravel()
                stats, totals = count_tokens(name, ids, np.array([0, len(ids)]), feature.vocabulary)
                add_counts(batch.stats, stats)
                add_counts(batch.totals, totals)


class Draw(FromTask):
    """What all the Task's steps give at fixed lengths, for one seed."""

    def __init__(self, task: seqio.Task, lengths: Mapping[str, int], number: int) -> None:
        super().__init__(task)
        self._lengths, self._number = dict(lengths), number
        self.cache_name = draws.cache_name(task.name, lengths, number)

    def contents(self) -> Contents:
        return contents_of_task(self._task, {"lengths": draws.label(self._lengths), "draw": self._number})

    def code(self) -> Settings:
        return as_json(describe_steps(self._task, all_steps=True).settings | self.source.code().settings)

    def shaping(self) -> Shaping:
        this, other = (Draw(self._task, self._lengths, self._number + n)._first_values() for n in (0, 1))
        return handwritten.shaping_of_draws(self._task, next(self._shards()).element_spec, this != other)

    def _first_values(self) -> list[bytes]:
        """What a model would get of the first examples, in the first shard that has any."""
        shards = (list(shard.take(_COMPARED_EXAMPLES).as_numpy_iterator()) for shard in self._shards())
        first = next(filter(None, shards), [])
        return [np.asarray(one.get(name, ())).tobytes() for one in first for name in ("inputs", "targets", LOSS_MASK)]

    def _examples(self, split: str, parts: Sequence[Any], index: int, count: int) -> tf.data.Dataset:
        task, tokenized = self._task, super()._examples(split, parts, index, count)
        with _SEEDING:
            seed = _seed_of(f"{self.name}shard{index}draw{self._number}")
            examples = task._validate_preprocessing(task.preprocess_postcache(tokenized, self._lengths, seed))
        if examples.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise DataError(f"Task {self.name} has a step that repeats its data without end.", "Take that step out.")
        return task._trim_output_features(examples, self._lengths)


def _seed_of(text: str) -> int:
    digest = hashlib.md5(text.encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest if int.from_bytes(digest, "little") < 2**63 else digest[:7], "little")
