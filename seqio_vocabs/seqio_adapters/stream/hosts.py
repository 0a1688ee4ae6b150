"""A host's turns at a stream of records, in the graph. sources/turns.py says how they are dealt."""

from collections.abc import Mapping

import tensorflow as tf

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.seqio_adapters.stream.batches import Dataset, map_batches, no_autograph
from seqio_vocabs.sources.turns import Turn, rotation

_FLAGS_PER_STEP = 512


def paths_and_turns(paths: Mapping[str, Turn]) -> Dataset:
    """(path, turn), where the turn is a vector for `pick`."""
    turns = tf.constant([turn[:3] for turn in paths.values()], tf.int64, [len(paths), 3])
    return Dataset.from_tensor_slices((tf.constant(list(paths), tf.string), turns))


def pick(records: Dataset, turn: tf.Tensor) -> Dataset:
    """Keeps this host's records, as `Turn.pick` does in NumPy."""
    slot, slots, offset = tf.unstack(turn)

    def flags(step: tf.Tensor) -> tf.Tensor:
        places = offset + step * _FLAGS_PER_STEP + tf.range(_FLAGS_PER_STEP, dtype=tf.int64)
        return tf.equal(places % slots, (slot + rotation(places // slots, slots)) % slots)

    # tf.data doesn't run a function that only returns its argument, so each record costs next to nothing.
    flagged = Dataset.zip(records, map_batches(Dataset.counter(), flags).unbatch())
    return map_batches(flagged.filter(no_autograph(lambda _, is_own: is_own)), lambda record, _: record)


def too_few_records(what: str, hosts: int) -> DataError:
    return DataError(
        f"{what} has too few records to give each of {hosts} hosts one, and a host without data would stall the "
        "others.",
        "Add records, or use fewer hosts.",
    )
