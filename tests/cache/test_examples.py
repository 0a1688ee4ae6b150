import hypothesis
import hypothesis.strategies as st
import numpy as np
import seqio
import tensorflow as tf

from seqio_vocabs.cache.store import examples as stored
from seqio_vocabs.cache.store import parsing
from seqio_vocabs.core import ragged, tfrecord
from seqio_vocabs.seqio_adapters.stream.columns import flat_tensors

EDGES = [edge + step for edge in (1 << 7, 1 << 14, 1 << 21, 1 << 28) for step in (-1, 0)]
IDS = st.lists(st.sampled_from([0, *EDGES, 2**31 - 1]) | st.integers(0, 300_000), max_size=70)
EXAMPLES = st.fixed_dictionaries(
    {"ids": IDS, "rows": st.lists(IDS, max_size=3), "text": st.binary(max_size=200), "texts": st.lists(st.binary())}
)


def block_of(batch):
    return {name: [tensor.numpy() for tensor in flat_tensors(column)] for name, column in batch.items()}


def batch_of(examples):
    def column(name):
        return [example[name] for example in examples]

    return {
        "ids": tf.ragged.constant(column("ids"), tf.int32, ragged_rank=1, row_splits_dtype=tf.int32),
        "rows": tf.ragged.constant(column("rows"), tf.int32, ragged_rank=2),
        "weights": tf.ragged.constant(column("ids"), tf.float32, ragged_rank=1) / 4,
        "label": tf.constant([len(ids) - 2 for ids in column("ids")], tf.int64),
        "flag": tf.constant([bool(ids) for ids in column("ids")]),
        "text": tf.constant(column("text")),
        "texts": tf.ragged.constant(column("texts"), tf.string, ragged_rank=1),
    }


@hypothesis.settings(max_examples=40)
@hypothesis.given(st.lists(EXAMPLES, min_size=1, max_size=4))
@hypothesis.example([{"ids": [], "rows": [], "text": b"", "texts": []}])
@hypothesis.example([{"ids": [300] * 20_000, "rows": [[], [1]], "text": b"\0" * 20_000, "texts": [b"", b"a\0"]}])
def test_records_are_those_of_seqio(examples):
    batch = batch_of(examples)
    # SeqIO stores a bool as an integer, but can't write one under protobuf 7.
    as_written = batch | {"flag": tf.cast(batch["flag"], tf.int64)}
    expected = [
        seqio.dict_to_tfexample({name: column[index] for name, column in as_written.items()})
        for index in range(len(examples))
    ]
    block = block_of(batch)
    assert list(map(tf.train.Example.FromString, stored.serialize(block))) == expected
    frames = [tfrecord.frame([example.SerializeToString()]) for example in expected]
    splits = ragged.offsets(np.array(list(map(len, frames))))
    parsed = parsing.parse(np.frombuffer(b"".join(frames), np.uint8), splits[:-1], splits[1:], ragged.columns_of(block))
    assert {n: [x.tolist() for x in flat] for n, flat in parsed.items()} == {
        n: [x.tolist() for x in flat] for n, flat in block.items()
    }


def test_features_are_described_without_the_batch_axis():
    assert stored.describe_features(
        block_of(batch_of([{"ids": [1], "rows": [[1]], "text": b"a", "texts": [b"a"]}]))
    ) == {
        "weights": {"shape": [None], "dtype": "float32"},
        "label": {"shape": [], "dtype": "int64"},
        "flag": {"shape": [], "dtype": "bool"},
        "ids": {"shape": [None], "dtype": "int32"},
        "rows": {"shape": [None, None], "dtype": "int32"},
        "text": {"shape": [], "dtype": "string"},
        "texts": {"shape": [None], "dtype": "string"},
    }
