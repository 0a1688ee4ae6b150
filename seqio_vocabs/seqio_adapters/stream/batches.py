"""Datasets whose elements are batches of examples.

tf.data's cost per element is most of a stock Task's time. So every step here works on batches, and a dataset of
single examples remembers the batches that it came from, for the next of our steps to go on with.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import seqio
import tensorflow as tf

from seqio_vocabs.graph.rows import Rows

# Each feature, dense or ragged, with the examples along the first axis.
Batch = dict[str, Any]
Dataset: TypeAlias = tf.data.Dataset

EXAMPLES_PER_BATCH = 512
_BULKY_EXAMPLES_PER_BATCH = 8
_NAMES_OF_FILES = re.compile(r"image|img|pixel|photo|frame|audio|video|jpe?g|png|wav|bytes", re.IGNORECASE)
_BATCHES, _IS_HIDDEN = "_seqio_vocabs_batches", "_seqio_vocabs_is_hidden"


def no_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Spares AutoGraph's slow conversion of a function that has no Python control flow on tensors."""
    return tf.autograph.experimental.do_not_convert(lambda *args: function(*args))


def map_batches(batches: Dataset, function: Callable[..., Any]) -> Dataset:
    """For cheap steps. Left to itself, tf.data would give each one threads and a buffer of several batches."""
    return batches.map(no_autograph(function), synchronous=True)


def map_in_parallel(batches: Dataset, function: Callable[..., Any]) -> Dataset:
    return batches.map(no_autograph(function), num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)


def has_batches(examples: Dataset) -> bool:
    return hasattr(examples, _BATCHES)


def to_batches(examples: Dataset) -> Dataset:
    if (batches := getattr(examples, _BATCHES, None)) is not None:
        return batches
    batches = examples.ragged_batch(_BULKY_EXAMPLES_PER_BATCH if bulky_features(examples) else EXAMPLES_PER_BATCH)
    setattr(batches, _IS_HIDDEN, True)
    return batches


def is_hidden_batches(dataset: Dataset) -> bool:
    """Whether these are batches that users never see, since they give and get single examples."""
    return hasattr(dataset, _IS_HIDDEN)


def bulky_features(examples: Dataset) -> list[str]:
    """Images and the like, known by their rank or, as a file's bytes, by their name. 512 would fill the memory."""

    def is_bulky(name: str, spec: Any) -> bool:
        if isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string and (spec.shape.rank or 0) > 1:
            return spec.dtype not in (tf.int32, tf.int64) or spec.shape.rank > 2
        return bool(_NAMES_OF_FILES.search(name))

    return [name for name, spec in examples.element_spec.items() if is_bulky(name, spec)]


def to_examples(batches: Dataset) -> Dataset:
    setattr(batches, _IS_HIDDEN, True)
    examples = batches.unbatch()
    if any(isinstance(spec, tf.RaggedTensorSpec) for spec in examples.element_spec.values()):
        # A row of a ragged matrix arrives as a tensor but is declared ragged until it has passed a function.
        examples = map_batches(examples, dict)
    setattr(examples, _BATCHES, batches)
    return examples


def with_cardinality_of(before: Dataset, examples: Dataset) -> Dataset:
    """tf.data forgets the number of examples when it unbatches them, and a later step may ask for it."""
    count = tf.get_static_value(before.cardinality())
    if count is None or count == tf.data.UNKNOWN_CARDINALITY or not has_batches(examples):
        return examples
    counted = examples.apply(tf.data.experimental.assert_cardinality(count))
    setattr(counted, _BATCHES, to_batches(examples))
    return counted


def resumable(batches: Dataset) -> Dataset:
    """Lets an iterator be saved. TensorFlow would refuse, as it takes kernels, word caches and counters for state."""
    options = tf.data.Options()
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    # An iterator that read ahead before it was restored would draw an epoch's order too early.
    options.experimental_warm_start = False
    return batches.with_options(options)


def as_rows(feature: tf.Tensor | tf.RaggedTensor) -> Rows:
    return Rows.of(feature if isinstance(feature, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(feature))


def size_of(batch: Batch) -> tf.Tensor:
    feature = next(iter(batch.values()))
    return feature.nrows(tf.int32) if isinstance(feature, tf.RaggedTensor) else tf.shape(feature)[0]


def merge_batches(batches: Dataset, count: int) -> Dataset:
    return map_batches(
        batches.ragged_batch(count), lambda batch: {name: x.merge_dims(0, 1) for name, x in batch.items()}
    )


def with_carry(batches: Dataset, cut: Callable[[dict[str, Rows], tf.Tensor], tuple[Any, dict[str, Rows]]]) -> Dataset:
    """Maps batches of rows, handing what is left of each to the next, so that batch edges don't show.

    `cut(rows, is_last)` returns its result and the rows left. It is called once more after the last batch.
    """
    nothing = {
        name: Rows(tf.zeros([0], spec.values.dtype), tf.zeros([1], tf.int32))
        for name, spec in batches.element_spec.items()
    }

    def step(left: dict[str, Rows], element: tuple[dict[str, Rows], tf.Tensor]) -> tuple[dict[str, Rows], Any]:
        batch, is_last = element
        result, left = cut({name: left[name].concat_rows(batch[name]) for name in batch}, is_last)
        return tf.nest.map_structure(lambda vector: tf.reshape(vector, [-1]), left), result

    marked = map_batches(batches, lambda batch: (batch, False)).concatenate(Dataset.from_tensors((nothing, True)))
    return marked.scan(nothing, no_autograph(step))


class ExampleRng:
    """Random numbers that depend on the seed and an example's index, and not on the batch that it is in."""

    def __init__(self, seed: tf.Tensor, first_index: tf.Tensor, count: tf.Tensor) -> None:
        self.seed, self.first_index, self._count = seed, first_index, count

    def uniform(self, width: int | tf.Tensor) -> tf.Tensor:
        """[examples, width]. Each step of Philox's counter gives four numbers."""
        steps = (width + 3) // 4
        counter = tf.stack([self.first_index * tf.cast(steps, tf.int64), self.seed[1]])
        numbers = tf.raw_ops.StatelessRandomUniformV2(
            shape=tf.stack([self._count, steps * 4]),
            key=tf.bitcast(self.seed[:1], tf.uint64),
            counter=tf.bitcast(counter, tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
        )
        return numbers[:, :width]


def map_randomly(
    batches: Dataset, function: Callable[[Any, ExampleRng], Any], count: Callable[[Any], tf.Tensor]
) -> Dataset:
    """Draws its seed as SeqIO's own preprocessors do, and keeps it in the iterator's state for checkpoints."""
    drawn = seqio.map_over_dataset(_only_seed, num_seeds=1)(Dataset.range(1)).get_single_element()

    def number(state: tuple[tf.Tensor, tf.Tensor], batch: Any) -> tuple[Any, Any]:
        seed, index = state
        return (seed, index + tf.cast(count(batch), tf.int64)), (batch, seed, index)

    numbered = batches.scan((tf.stack(drawn), tf.constant(0, tf.int64)), no_autograph(number))
    return map_batches(numbered, lambda batch, seed, index: function(batch, ExampleRng(seed, index, count(batch))))


def _only_seed(_: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return seed


def shuffle_within(batches: Dataset) -> Dataset:
    def shuffle(batch: Mapping[str, Any], rng: ExampleRng) -> Batch:
        order = tf.argsort(rng.uniform(1)[:, 0])
        return {name: tf.gather(feature, order) for name, feature in batch.items()}

    return map_randomly(batches, shuffle, size_of)
