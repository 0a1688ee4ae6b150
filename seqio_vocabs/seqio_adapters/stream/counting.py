"""How large a Task is: from its cache's index, or counted once."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import seqio
import tensorflow as tf
import tqdm

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.cache.recipes.rates import Size
from seqio_vocabs.cache.store.documents import open_documents
from seqio_vocabs.cache.store.tokenizer import CachedTokenizer
from seqio_vocabs.core import ragged
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.deterministic.data import CachedData
from seqio_vocabs.deterministic.task import OpenTask
from seqio_vocabs.objectives import blocks
from seqio_vocabs.objectives.encoding import encode_block
from seqio_vocabs.objectives.packing.format import RowFormat
from seqio_vocabs.seqio_adapters.stream.cached import cache_pieces
from seqio_vocabs.seqio_adapters.stream.numpy_stream import NumpyStream, can_stream
from seqio_vocabs.seqio_adapters.stream.reading import Read, TaskRecipe
from seqio_vocabs.sources.source import Tally

_counted: weakref.WeakKeyDictionary[Any, dict[str, Size]] = weakref.WeakKeyDictionary()


def _once(owner: Any, name: str, what: Any, sizes: Callable[[], Iterable[Size]]) -> Size:
    known = _counted.setdefault(owner, {})
    if (key := comparing.digest(repr(what))) not in known:
        examples = tokens = 0
        with tqdm.tqdm(desc=f"Counting {name}", unit=" examples", unit_scale=True, leave=False, delay=0.5) as bar:
            for size in sizes():
                examples, tokens = examples + size.examples, tokens + size.tokens
                bar.update(size.examples)
        known[key] = Size(examples, tokens)
    return known[key]


def count_records(recipe: TaskRecipe, split: str) -> int:
    """Counts the records that are left after the user's steps. Nothing is tokenized."""
    source = recipe.source

    def sizes() -> Iterable[Size]:
        recipe.describe_before_running()
        return (Size(ragged.count(block), 0) for block in source.read_split(split, Tally()))

    return _once(source, recipe.name, split, sizes).examples


def measure(task: Any, split: str, lengths: Mapping[str, Any] | None) -> Size:
    """The examples and the tokens of one epoch at these lengths. Without lengths, those of the whole documents."""
    return _once(task, task.name, (split, sorted((lengths or {}).items())), lambda: _sizes(task, split, lengths))


def mean_length(task: Any, split: str, lengths: Mapping[str, Any], enough: int) -> float:
    """The tokens of an example: of all of them where a cache's index tells, and else of the first `enough`."""
    examples = tokens = 0
    for size in _sizes(task, split, lengths):
        examples, tokens = examples + size.examples, tokens + size.tokens
        if examples >= enough:
            break
    return tokens / max(examples, 1)


def _sizes(task: Any, split: str, lengths: Mapping[str, Any] | None) -> Iterable[Size]:
    is_cached = bool(task.supports_caching and task.cache_dir)
    recipe: TaskRecipe | None = task.recipe if getattr(task, "_is_as_made", False) else None
    if recipe is None:
        names = [name for name in ("inputs", "targets") if name in task.output_features]
    else:
        features_of = recipe.objective.features if lengths else recipe.objective.encoded_features
        features = features_of(recipe.tokenizer)
        names = [name for name, feature in features.items() if feature.holds_ids]
        if is_cached and (size := _from_index(recipe, split, lengths, names)):
            return [size]
    if recipe and not lengths:
        return _encoded_sizes(recipe, split, names, is_cached)
    if recipe and can_stream(recipe, is_cached):
        stream = NumpyStream(recipe, lengths, Read(split), is_cached, 1, is_counted=False)
        return (Size(ragged.count(block), sum(len(block[name][0]) for name in names)) for block in stream)
    dataset = task.get_dataset(lengths, split, is_cached, shuffle=False)
    sizes = dataset.map(lambda example: tf.add_n([tf.size(example[name], tf.int64) for name in names]))
    return (Size(len(batch), int(batch.sum())) for batch in sizes.batch(1024).as_numpy_iterator())


def _encoded_sizes(recipe: TaskRecipe, split: str, names: list[str], is_cached: bool) -> Iterable[Size]:
    source, tally = recipe.source, Tally()
    if is_cached:
        pieces = cache_pieces(finding.open_cache(recipe, split, seqio.get_global_cache_dirs()), Read(split))
        encoded = (block for piece in range(pieces.count) for block in pieces.blocks(piece))
    else:
        recipe.describe_before_running()
        tokenizer = recipe.vocabulary._fastest_tokenizer().parsing(recipe.parse_special_tokens)
        records = source.read_split(split, tally)
        encoded = (encode_block(recipe.objective, tokenizer, block, source, tally) for block in records)
    return (Size(ragged.count(block), sum(len(block[name][0]) for name in names)) for block in encoded)


def _from_index(recipe: TaskRecipe, split: str, lengths: Mapping[str, Any] | None, names: list[str]) -> Size | None:
    documents = open_documents(cache := finding.open_cache(recipe, split, seqio.get_global_cache_dirs()))
    if documents is None or any(documents.columns.get(name, ("int32", 1)) != ("int32", 1) for name in names):
        return None
    if not lengths:
        return Size(documents.count, sum(int(documents.lengths(name).sum(dtype=np.int64)) for name in names))
    if not blocks.has_plan(recipe.objective) or not all(isinstance(lengths.get(name), int) for name in names):
        return None
    format = RowFormat({name: lengths[name] for name in names}, packing=None)
    tokenizer = CachedTokenizer.of(recipe.tokenizer, cache.manifest)
    task = OpenTask.of(
        recipe.name, CachedData(cache, documents), recipe.objective, tokenizer, recipe.parse_special_tokens
    )
    examples = task.examples(format, lengths, rows_version=2 if recipe.stream.drops_ties else 1)
    sizes = np.concatenate(list(examples.sizes(0)))
    return Size(len(sizes), int(sizes.sum(dtype=np.int64)))
