"""Shuffles a few things anew in each epoch, so that a restored run gets the unbroken run's orders.

`Dataset.shuffle` counts the orders that it has drawn, and tf.data saves the count only while the shuffle still has
elements to give. A shuffle of a few files is emptied at once by the reader that opens them. So this one draws from a
generator that we hold, and a second, idle shuffle on the same generator saves and restores the count.
"""

import tensorflow as tf
from tensorflow.core.framework import tensor_pb2, types_pb2

from seqio_vocabs.seqio_adapters.stream.batches import Dataset
from seqio_vocabs.seqio_adapters.stream.saved_iterators import Mark, mark

_SHUFFLE = "Iterator::Root::Shuffle"


class _Shuffle(Dataset):
    def __init__(self, dataset: Dataset, size: int, seeds: tuple[int, int], generator: tuple[tf.Tensor, ...]) -> None:
        self._dataset, self._generator = dataset, generator
        # Where the generator can't be found, as on a worker of tf.data service, the op makes one from the seeds.
        variant = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=dataset._variant_tensor,
            buffer_size=size,
            seed=seeds[0],
            seed2=seeds[1],
            seed_generator=generator[0],
            output_types=dataset._flat_types,
            output_shapes=dataset._flat_shapes,
        )
        super().__init__(variant)

    def _inputs(self) -> list[Dataset]:
        return [self._dataset]

    @property
    def element_spec(self) -> object:
        return self._dataset.element_spec


class _DrawnOrders:
    def __init__(self, seeds: tuple[int, int], generator: tuple[tf.Tensor, ...]) -> None:
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        self._idle = iter(_Shuffle(Dataset.range(1), 1, seeds, generator).with_options(options))
        # Starting the idle shuffle has drawn an order, which is taken back.
        names = "epoch_num_random_samples num_random_samples seed seed2 epoch num_elements slices_size"
        start = {_SHUFFLE: dict.fromkeys(names.split(), 0) | {"end_of_input_sequence": 1}}
        states = [_state(*item) for item in (start | {f"{_SHUFFLE}:buffer": {"num_elements": 0}}).items()]
        self._idle._restore_from_tensors({"_STATE": tf.stack(states)})

    def save(self) -> bytes:
        return self._idle._save().numpy()

    def restore(self, state: bytes) -> None:
        self._idle._restore(state)


def _state(name: str, values: dict[str, int]) -> tf.Tensor:
    """One op's part of a saved iterator."""
    proto = tensor_pb2.TensorProto(dtype=types_pb2.DT_VARIANT)
    proto.variant_val.add(
        type_name="tensorflow::Iterator",
        metadata="@@".join([name, *values]).encode(),
        tensors=[tf.make_tensor_proto(value, tf.int64) for value in values.values()],
    )
    return tf.io.parse_tensor(proto.SerializeToString(), tf.variant)


def shuffle_each_epoch(dataset: Dataset, size: int, seed: int | None) -> Dataset:
    """The orders are those of `dataset.shuffle(size, seed)`."""
    if seed is None or not tf.executing_eagerly():
        return mark(dataset.shuffle(size, seed), Mark("The shuffle", lambda: {"part": "shuffle"}))
    seeds = tf.compat.v1.get_seed(seed)
    generator = tuple(tf.raw_ops.AnonymousSeedGenerator(seed=seeds[0], seed2=seeds[1], reshuffle=True))
    orders = _DrawnOrders(seeds, generator)
    shuffled = _Shuffle(dataset, size, seeds, generator)
    return mark(shuffled, Mark("The shuffle", lambda: {"part": "shuffle"}, outer_state=orders))
