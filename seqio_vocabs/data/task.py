"""A `seqio.Task` that stays in batches from its source to its last step."""

import dataclasses
import re
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import seqio
import tensorflow as tf

from seqio_vocabs.data import cached, foreign_sources
from seqio_vocabs.data.batches import (
    Batch,
    Dataset,
    map_batches,
    map_in_parallel,
    resumable,
    shuffle_within,
    to_batches,
    to_examples,
)
from seqio_vocabs.data.manifest import Manifest, build_command
from seqio_vocabs.data.objectives import Objective
from seqio_vocabs.data.sources import FileSource
from seqio_vocabs.data.tokens import Truncation
from seqio_vocabs.errors import CacheError
from seqio_vocabs.vocabularies.tokenizer import TokenizerVocabulary

ID_ZERO_MEND = (
    "SeqIO and T5X take id 0 for padding, and would silently drop it. Give the vocabulary t5_start_tokens=True or, "
    "outside T5X and with the feature converters of seqio_vocabs, pass allow_id_zero=True."
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that a Task is made from. Unlike the Task, it pickles."""

    name: str
    source: seqio.DataSource
    vocabulary: TokenizerVocabulary
    objective: Objective
    parse_special_tokens: bool
    allow_id_zero: bool
    shuffle_buffer_size: int | None
    cache_name: str

    def token_settings(self) -> dict[str, Any]:
        """What shapes the cached tokens, beside the vocabulary and the files."""
        settings = {
            **self.objective._token_settings(self.vocabulary),
            "parse_special_tokens": self.parse_special_tokens,
        }
        if isinstance(source := self.source, FileSource):
            reading = {"format": source.format, "delimiter": source.reading.delimiter, "quoted": source.reading.quoted}
            settings |= reading | {"skip_bad_records": source.skip_bad_records}
        return settings

    def source_names(self, split: str) -> list[Any]:
        """Ways to say which data a split is. A cache is of the same data if one of them agrees."""
        if isinstance(self.source, FileSource):
            return [self.source.given_patterns.get(split), self.source.patterns.get(split)]
        if isinstance(self.source, seqio.TfdsDataSource):  # A version of a dataset is the same in every folder.
            loader = self.source.tfds_dataset
            return [f"TFDS {loader.get_split_params(split)[0]} {loader._map_split(split)}"]
        return [re.sub(r" at 0x[0-9a-f]+", "", str(self.source))]

    def differences(self, manifest: Manifest, splits: tuple[str, ...]) -> list[str]:
        found = []
        if manifest.fingerprint != self.vocabulary.fingerprint:
            found.append(
                f"the vocabulary was {manifest.vocabulary} ({manifest.fingerprint}) "
                f"and is {self.vocabulary} ({self.vocabulary.fingerprint})"
            )
        settings = self.token_settings()
        for name in sorted(settings.keys() | manifest.settings.keys()):
            if settings.get(name) != manifest.settings.get(name):
                found.append(f"{name} was {manifest.settings.get(name)!r} and is {settings.get(name)!r}")
        for split in splits:
            names = self.source_names(split)
            if split not in manifest.splits:
                found.append(f"the split {split!r} wasn't cached")
            elif not any(name in names for name in manifest.splits[split].source):
                found.append(f"the source of {split!r} was {manifest.splits[split].source[0]} and is {names[0]}")
        return found


class BatchedTask(seqio.Task):
    """What `add_task` returns. Its `preprocessors` are also there for SeqIO's own tools, such as its caching job."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._truncation = Truncation(recipe.name)
        # SeqIO truncates by itself, and its Evaluator finds the lengths only for a Task whose steps need none.
        shaping = [] if recipe.objective._truncates else [self._shape]
        caching = [seqio.CacheDatasetPlaceholder()] if recipe.source.caching_permitted else []
        super().__init__(
            recipe.name,
            recipe.source,
            recipe.objective._features(recipe.vocabulary),
            [self._tokenize, *caching, *shaping],
            shuffle_buffer_size=recipe.shuffle_buffer_size or seqio.dataset_providers.SHUFFLE_BUFFER_SIZE,
            **recipe.objective._evaluation(),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchedTask, (self.recipe,)

    def counts(self) -> dict[str, int]:
        """What this process has left out so far. Truncation counts again in every epoch, and runs ahead of training."""
        examples, tokens = self._truncation.counts.numpy().tolist()
        skipped = len(self.source.skipped) if isinstance(self.source, FileSource) else 0
        return {"skipped_records": skipped, "truncated_examples": examples, "truncated_tokens": tokens}

    def record_batches(self, records: Dataset) -> Dataset:
        return foreign_sources.field_batches(records, self.recipe.objective._fields(), self.name)

    def tokenize_batch(self, batch: Batch) -> Batch:
        recipe = self.recipe
        return self._without_id_zero(recipe.objective._tokenizer(recipe.vocabulary, recipe.parse_special_tokens)(batch))

    def _without_id_zero(self, batch: Batch) -> Batch:
        """Catches what can't be known at registration, such as a chat template or a text that spells the pad token."""
        if self.recipe.allow_id_zero:
            return batch
        vocabulary = self.recipe.vocabulary
        is_padding = vocabulary.pad_id == 0 and vocabulary.eos_id != 0
        mend = "It would be taken for padding. Give the vocabulary a new pad_token." if is_padding else ID_ZERO_MEND
        message = f"Task {self.name}: the data holds {vocabulary.id_to_token(0)}, id 0. {mend}"
        names = batch.keys() & {"inputs", "targets"}
        checks = [tf.Assert(tf.reduce_all(batch[name].flat_values != 0), [message]) for name in names]
        with tf.control_dependencies(checks):
            return batch | {name: tf.ragged.map_flat_values(tf.identity, batch[name]) for name in names}

    def _tokenize(self, dataset: Dataset) -> Dataset:
        return to_examples(map_in_parallel(self.record_batches(dataset), self.tokenize_batch))

    def _shape(self, dataset: Dataset, sequence_length: Mapping[str, Any] | None) -> Dataset:
        return self.recipe.objective._shape(dataset, sequence_length, dict(self.output_features), self._truncation)

    def get_dataset(
        self,
        sequence_length: Mapping[str, Any] | None = None,
        split: str = "train",
        use_cached: bool = False,
        shuffle: bool = True,
        shuffle_buffer_size: int | None = None,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        num_epochs: int | None = 1,
        trim_output_features: bool = True,
        try_in_mem_cache: bool = True,
    ) -> Dataset:
        """`seqio.Task.get_dataset`. A shuffle mixes the source's blocks, then the documents and examples of a batch."""
        truncates = self.recipe.objective._truncates
        if seed is not None and self.recipe.cache_name != self.name:
            # A Mixture gives all its Tasks one seed. Those that share their data mustn't read it in step.
            seed = (seed + zlib.crc32(self.name.encode())) % 2**31
        if use_cached:
            batches = self._read_cache(split, shuffle, seed, shard_info or seqio.ShardInfo(0, 1)).repeat(num_epochs)
        else:
            records = self.record_batches(foreign_sources.read_shard(self.source, split, shuffle, seed, shard_info))
            # Repeated first, so that the tokenizer's threads don't run dry at the end of each epoch.
            batches = map_in_parallel(records.repeat(num_epochs), self.tokenize_batch)
        with seqio.map_seed_manager(seed):
            batches = shuffle_within(batches) if shuffle else batches
            lengths = sequence_length if trim_output_features or not truncates else None
            batches = to_batches(self._shape(to_examples(batches), lengths))
            batches = shuffle_within(batches) if shuffle and not truncates else batches
        examples = to_examples(resumable(batches).prefetch(1))
        buffer_size = shuffle_buffer_size or self.recipe.shuffle_buffer_size
        return examples.shuffle(buffer_size, seed) if shuffle and buffer_size else examples

    @property
    def cache_dir(self) -> str | None:
        found = self._find_cache()
        return cached.folder_of(*found) if found else None

    def _find_cache(self) -> tuple[str, str] | None:
        """A cache's root and name. SeqIO's own job knows no `cache_name`, and writes under the Task's."""
        places = (
            (root, name) for name in (self.recipe.cache_name, self.name) for root in seqio.get_global_cache_dirs()
        )
        return next((place for place in places if cached.is_complete(cached.folder_of(*place))), None)

    def assert_cached(self) -> None:
        if not self.cache_dir:
            roots = seqio.get_global_cache_dirs()
            where = (
                ", ".join(roots)
                or "any folder: name one with seqio.add_global_cache_dirs or T5X's --seqio_additional_cache_dirs"
            )
            raise CacheError(
                f"Task {self.name} has no cache in {where}. Turn use_cached off, or build it: "
                f"{build_command(self.name, roots[0] if roots else 'DIR')}"
            )

    def _read_cache(self, split: str, shuffle: bool, seed: int | None, shard_info: seqio.ShardInfo) -> Dataset:
        self.assert_cached()
        root, name = map(str, self._find_cache() or ())
        folder = cached.folder_of(root, name)
        manifest = Manifest.read(folder)
        mend = build_command(self.name, root, manifest.flags if manifest else None, overwrite=True)
        if manifest is None:
            warnings.warn(
                f"The cache in {folder} has no manifest, so nothing shows that it was made with this vocabulary. "
                f"To get one: {mend}",
                stacklevel=3,
            )
        elif differences := self.recipe.differences(manifest, (split,)):
            raise CacheError(
                f"The cache in {folder} doesn't fit Task {self.name}: {'; '.join(differences)}. Rebuild it with the "
                f"flags that register the Task as it is now. With those of the last build: {mend}"
            )
        return map_batches(
            cached.read_batches(folder, split, manifest, shard_info, shuffle, seed, mend), self._without_id_zero
        )
