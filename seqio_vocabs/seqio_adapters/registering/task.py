"""A `seqio.Task` that stays in batches from its source to its last step."""

import dataclasses
import operator
import zlib
from collections.abc import Mapping
from typing import Any

import seqio
import tensorflow as tf

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.cache.store.cache import CachedSplit
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.identity.comparing import labelled
from seqio_vocabs.migrations.streams import changes_of
from seqio_vocabs.objectives.base import Objective, inherits
from seqio_vocabs.objectives.denoising import SpanCorruption
from seqio_vocabs.objectives.encoding import encodes_plain_text
from seqio_vocabs.objectives.text_to_text import TextToText
from seqio_vocabs.seqio_adapters.stream import id_zero
from seqio_vocabs.seqio_adapters.stream.batches import Dataset, map_batches, resumable, shuffle_within, to_examples
from seqio_vocabs.seqio_adapters.stream.cached import cached_batches
from seqio_vocabs.seqio_adapters.stream.counting import count_records
from seqio_vocabs.seqio_adapters.stream.encoding import Encode
from seqio_vocabs.seqio_adapters.stream.features import SeqioFeatures, as_seqio
from seqio_vocabs.seqio_adapters.stream.reading import Read, TaskRecipe
from seqio_vocabs.seqio_adapters.stream.saved_iterators import Mark, mark
from seqio_vocabs.seqio_adapters.stream.shaping import Shape, without_eos


class BatchedTask(seqio.Task):
    """What `add_task` returns: a `seqio.Task` that works on batches of examples inside, for speed.

    It has all the members of `seqio.Task`. Those below are new, or behave differently.
    """

    def __init__(self, recipe: TaskRecipe) -> None:
        self.recipe = recipe
        self._encode, self._shape = Encode(recipe), Shape(recipe)
        objective, source = recipe.objective, recipe.source.data_source
        features = {name: as_seqio(x, recipe.vocabulary) for name, x in objective.features(recipe.tokenizer).items()}
        placeholder = [seqio.CacheDatasetPlaceholder()] if source.caching_permitted else []
        self._steps = [self._encode, *placeholder, self._shape]
        if _always_ends_in_eos(objective) and all(feature.rank == 1 for feature in features.values()):
            # Together these change nothing. `add_task_with_sentinels` puts its own step between them.
            self._steps += without_eos, seqio.preprocessors.append_eos_after_trim
        super().__init__(
            recipe.name,
            source,
            features,
            list(self._steps),
            shuffle_buffer_size=recipe.shuffle_buffer_size or seqio.dataset_providers.SHUFFLE_BUFFER_SIZE,
            **objective.evaluation(),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchedTask, (self.recipe,)

    @property
    def output_features(self) -> SeqioFeatures:
        """The Task's features. On a host without the source files, their ranks and types are taken from the cache."""
        features = self._output_features
        if self.recipe.has_seen_data or not (folder := self.cache_dir):
            return features
        try:
            columns = CachedSplit(folder, self.splits[0], None, "").columns()
        except CacheError:  # The error is reported when the Task is read.
            return features
        return {
            name: dataclasses.replace(feature, rank=columns[name].rank, dtype=tf.as_dtype(columns[name].dtype))
            if name in columns
            else feature
            for name, feature in features.items()
        }

    def counts(self) -> dict[str, int]:
        """Returns how much this process has skipped, truncated, dropped and left out so far.

        All counts but "skipped_records" grow again in every epoch, and run ahead of training, since the stream reads
        ahead. Once a cache has been opened, its records are counted as the cache job counted them.

        The result always has "skipped_records", "truncated_examples" and "truncated_tokens". It has "dropped_records"
        and "dropped_examples" if the Task is set up to drop any, or has done so. The following appear once they occur,
        and count the strings of conversations that didn't reach the ids:

        - "left_out_reasoning": reasoning, in a field, a content part or `<think>` tags.
        - "left_out_content": a part of a user's or the assistant's message.
        - "left_out_system_prompts" and "left_out_results": a system prompt or a tool's result, or a part of one.
        - "left_out_calls": a tool call's name, and each string in its arguments.
        - "left_out_tools": a tool's name, and each description or other text in its schema.
        - "left_out_fields": any other string in a message, such as its `name` or an image's address.

        "spelled_markers" counts the template's special tokens that a record spelled, and that stayed text. Of plain
        documents, it counts those that spell any special token.
        """
        recipe, tally = self.recipe, self.recipe.source.tally
        examples, tokens, dropped = map(operator.add, self._shape.fitting.counts(), tally.fitted)
        of_records = tally.counts(self._encode.plain_text.counts())
        counts = {"skipped_records": 0, "truncated_examples": examples, "truncated_tokens": tokens}
        may_drop = recipe.source.selection.preprocess or recipe.objective.too_long == "drop"
        if may_drop or dropped or "dropped_records" in of_records:
            counts |= {"dropped_records": 0, "dropped_examples": dropped}
        return counts | of_records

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
        """Returns the Task's examples as a `tf.data.Dataset`, as `seqio.Task.get_dataset` does.

        An iterator that is saved with `tf.train.Checkpoint` resumes at its next example. Restoring it is refused if the
        files, the vocabulary, a setting or the shard has changed.

        Args:
            sequence_length: The length of each feature. With None, nothing is split or truncated.
            split: The split to read.
            use_cached: Read the Task's cache, from SeqIO's global cache folders, instead of its source.
            shuffle: Mix blocks of 512 kB from all over the source, and then the examples within about 2 MB. That is too
                weak for sorted files. A cache is read in short runs from all over, which mixes those too.
            shuffle_buffer_size: Also shuffle through a buffer of this many examples, which is slower.
            seed: Gives the same examples in the same order on every run, and with any engine.
            shard_info: This host's shard. Shards don't overlap, and together they hold all the data.
            num_epochs: How often to read the data. None repeats it without end.
            trim_output_features: Truncate the features to `sequence_length`.
            try_in_mem_cache: Has no effect, unless the Task's preprocessors or source were replaced.

        Raises:
            CacheError: With `use_cached`, there is no cache, or one that doesn't fit the Task.
            DataError: The split, its files or the lengths are wrong.
        """
        if not self._is_as_made:
            arguments = shuffle_buffer_size, seed, shard_info, num_epochs, trim_output_features, try_in_mem_cache
            return resumable(super().get_dataset(sequence_length, split, use_cached, shuffle, *arguments))
        recipe, features = self.recipe, self.output_features
        if seed is not None and recipe.cache_name != self.name:
            # A Mixture gives all its Tasks one seed. Tasks that share their data mustn't read it in the same order.
            seed = (seed + zlib.crc32(self.name.encode())) % 2**31
        read = Read(split, shuffle, seed, shard_info, num_epochs in (None, -1), recipe.stream)
        recipe.describe_before_running()
        # As in SeqIO, a source that may not be cached is read directly.
        if is_cached := use_cached and self.supports_caching:
            batches = cached_batches(finding.open_cache(recipe, split, seqio.get_global_cache_dirs()), read)
            batches = map_batches(batches, lambda batch: id_zero.checked_batch(recipe, batch, features))
            batches = batches.repeat(num_epochs)
        else:
            records = recipe.source.batches(read)
            self._encode.check_first_record(split)
            # Repeated first, so that the tokenizer's threads don't run dry at the end of each epoch.
            batches = self._encode.batches(records.repeat(num_epochs), features, read.is_endless)
        with seqio.map_seed_manager(seed):
            batches = shuffle_within(batches) if shuffle else batches
            batches = self._shape.batches(batches, features, sequence_length, trim_output_features, read.is_endless)
            batches = shuffle_within(batches) if shuffle and not self._shape.keeps_examples else batches
        buffer_size = shuffle_buffer_size or recipe.shuffle_buffer_size
        stored_settings = {
            "shuffle_buffer_size": buffer_size,
            "num_epochs": None if read.is_endless else int(num_epochs or 0),
        }
        task_mark = Mark(
            f"Task {self.name}", lambda: self._run_settings(sequence_length, read, is_cached) | stored_settings
        )
        examples = to_examples(mark(resumable(batches).prefetch(1), task_mark))
        return examples.shuffle(buffer_size, seed) if shuffle and buffer_size else examples

    @property
    def _is_as_made(self) -> bool:
        """False once someone has changed the steps or the source. SeqIO's `get_dataset` then runs them."""
        return list(self.preprocessors) == self._steps and self.source is self.recipe.source.data_source

    def num_input_examples(self, split: str) -> int | None:
        """Returns the number of records in `split`: as given to `add_task`, or from the cache, or counted once."""
        if (given := super().num_input_examples(split)) is not None:
            return given
        return self.get_cached_stats(split)["examples"] if self.cache_dir else count_records(self.recipe, split)

    def get_cached_stats(self, split: str = "train") -> Mapping[str, Any]:
        """Returns SeqIO's statistics of the cached `split`, such as its number of "examples".

        Raises:
            CacheError: There is no cache, or one that doesn't fit the Task.
        """
        return finding.open_cache(self.recipe, split, seqio.get_global_cache_dirs()).stats()

    def _run_settings(self, lengths: Mapping[str, Any] | None, read: Read, is_cached: bool) -> dict[str, Any]:
        """Returns the settings that a saved iterator over this Task depends on, apart from the data."""
        identity = self.recipe.identity()
        return {
            "part": "task",
            "the vocabulary": labelled(str(self.recipe.vocabulary), identity.vocabulary),
            **identity.tokens.settings,
            **identity.source_code.settings,
            **identity.examples.settings,
            **read.settings(lengths),
            **changes_of(self.recipe.objective, self.recipe.tokenizer, self.recipe.stream, is_cached),
        }

    @property
    def cache_dir(self) -> str | None:
        """The folder of this Task's cache among SeqIO's global cache folders, or None if it has none."""
        found = finding.find_cache([self.recipe.cache_name, self.name], seqio.get_global_cache_dirs())
        return found[1] if found else None

    def assert_cached(self) -> None:
        """Raises `CacheError` if the Task has no cache. The message gives the command that builds one."""
        if not self.cache_dir:
            raise finding.no_cache(self.name, seqio.get_global_cache_dirs())


def _always_ends_in_eos(objective: Objective) -> bool:
    is_pair = isinstance(objective, TextToText) and inherits(objective, Objective, "shape", "shape_batch")
    return encodes_plain_text(objective) and (is_pair or inherits(objective, SpanCorruption, "shape", "shape_batch"))
