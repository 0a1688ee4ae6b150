"""Checks that any `seqio.Vocabulary` behaves as a Task expects. It needs the extra `testing`."""

import copy
import pickle
from collections.abc import Hashable, Sequence
from typing import Any

import hypothesis
import seqio
import tensorflow as tf
from hypothesis import strategies

__all__ = ["awkward_texts", "check_vocabulary"]

_FRAGMENTS = (
    *(" ", "  ", "    ", "\n", "\r\n", "\t", "\xa0", "\u3000", "\u2028", "\x00", "\x7f", "\ufeff", "\ufffd"),
    *("'", "'s", "'LL", "n't", "0", "12", "3456", "-", "---", "!", ".", "/", "<", ">", "_", "##", "▁", "Ġ"),
    *("a", "the", "Tide", "POOL", "é", "e\u0301", "ß", "İ", "ﬁ", "海", "藻", "カ", "ёж", "कि", "مد", "६", "🦀", "👩‍👧"),
)


def awkward_texts(tokens: Sequence[str] = ()) -> strategies.SearchStrategy[str]:
    """Returns a Hypothesis strategy for texts that tokenizers often get wrong.

    The texts are full of whitespace, digits, apostrophes, NUL and many scripts.

    Args:
        tokens: The spellings of special tokens to mix in.
    """
    fragments = [strategies.sampled_from(_FRAGMENTS), strategies.text(max_size=2)]
    fragments += [strategies.sampled_from(tokens)] if tokens else []
    return strategies.lists(strategies.one_of(fragments), max_size=12).map("".join)


def check_vocabulary(
    vocabulary: seqio.Vocabulary, inputs: strategies.SearchStrategy[Any] | None = None, max_examples: int = 25
) -> None:
    """Checks that a vocabulary of any class behaves as a Task expects.

    - The Python and the TensorFlow methods agree, also inside `Dataset.map`.
    - Inputs may be scalar, dense, ragged or empty, and of any rank.
    - Ids are int32 and below `vocab_size`.
    - `_decode` goes on past EOS, as trainers expect.
    - A copy and a pickle are equal to the original, and give the same ids.

    Args:
        vocabulary: The vocabulary to check.
        inputs: A Hypothesis strategy for what to encode, by default `awkward_texts`. For a vocabulary that passes ids
            through, give one for lists of ids.
        max_examples: The number of inputs to try.

    Raises:
        AssertionError: A check failed. The message has a small example.

    Examples:
        >>> sv.testing.check_vocabulary(sv.UnigramVocabulary(["crab", "kelp"], split_on_space=True), max_examples=3)
    """
    clones = [copy.deepcopy(vocabulary), pickle.loads(pickle.dumps(vocabulary))]
    for clone in clones:
        _expect("A copy's equality", [clone == vocabulary, clone != vocabulary], [True, False])
        if isinstance(vocabulary, Hashable):
            _expect("A copy's hash", hash(clone), hash(vocabulary))
    _check_range(vocabulary, [id for id in (vocabulary.pad_id, vocabulary.eos_id, vocabulary.unk_id) if id is not None])

    if inputs is None:
        spell = getattr(vocabulary, "id_to_token", lambda id: None)
        special = (vocabulary.pad_id, vocabulary.eos_id, vocabulary.unk_id, vocabulary.vocab_size - 1)
        inputs = awkward_texts([token for id in special if id is not None and (token := spell(id))])
    settings = hypothesis.settings(max_examples=max_examples, deadline=None, derandomize=True, database=None)
    some_ids = strategies.lists(strategies.integers(0, 3) | strategies.integers(0, vocabulary.vocab_size - 1))
    seen: list[Any] = []

    @settings
    @hypothesis.given(inputs, some_ids)
    def check_one(value: Any, ids: list[int]) -> None:
        encoded = list(vocabulary.encode(value))
        _check_range(vocabulary, encoded)
        tensor = tf.constant(value, tf.string if isinstance(value, str) else tf.int32)
        _expect("encode_tf", _listed(vocabulary.encode_tf(tensor)), encoded)
        _expect("A copy's encode", [list(clone.encode(value)) for clone in clones], [encoded] * len(clones))
        for row in encoded, ids:
            expected, decoded = vocabulary.decode(row), _listed(vocabulary.decode_tf(tf.constant(row, tf.int32)))
            # Ids that pass through keep their shape, with padding after EOS.
            _expect("decode_tf", decoded if isinstance(expected, str) else decoded[: len(expected)], expected)
        if isinstance(value, str):
            _check_private_decoding(vocabulary, encoded)
        seen.append(value)

    check_one()
    _check_shapes(vocabulary, (seen * 6)[-6:])


def _check_private_decoding(vocabulary: seqio.Vocabulary, ids: list[int]) -> None:
    """Trainers count a packed row's bytes with `_decode` and `_decode_tf`, so those must go on through EOS."""
    if vocabulary.eos_id is None or vocabulary.eos_id in ids or not vocabulary.decode(ids).strip():
        return
    for name, decode in (
        ("_decode", vocabulary._decode),
        ("_decode_tf", lambda row: _listed(vocabulary._decode_tf(tf.constant(row, tf.int32)))),
    ):
        first, both = decode([*ids, vocabulary.eos_id]), decode([*ids, vocabulary.eos_id, *ids])
        _expect(f"Whether {name} goes on after EOS", len(both) > len(first), True)


def _check_shapes(vocabulary: seqio.Vocabulary, values: list[Any]) -> None:
    is_text = isinstance(values[0], str)

    def nested(convert: Any, places: Any) -> Any:
        return [nested(convert, place) for place in places] if isinstance(places, list) else convert(places)

    dense = [[0, 1, 2], [[0, 1, 2], [3, 4, 5]], [[[0], [1]], [[2], [3]]], [], [[], []]]
    ragged = [[[0, 1], [], [2]], [[[0], []], [], [[1, 2, 3]]]]
    for places in dense + ragged if is_text else dense[:1] + ragged:
        make = tf.constant if is_text and places in dense else tf.ragged.constant
        tensor = make(nested(values.__getitem__, places), tf.string if is_text else tf.int32)
        expected = nested(lambda place: list(vocabulary.encode(values[place])), places)
        ids = vocabulary.encode_tf(tensor)
        _expect(f"encode_tf of {tensor}", (ids.dtype, _listed(ids)), (tf.int32, expected))
        mapped = tf.data.Dataset.from_tensors(tensor).map(vocabulary.encode_tf).get_single_element()
        _expect(f"Dataset.map over {tensor}", _listed(mapped), expected)
        if is_text:
            texts = nested(lambda place: vocabulary.decode(vocabulary.encode(values[place])), places)
            _expect(f"decode_tf of {ids}", _listed(vocabulary.decode_tf(ids)), texts)


def _check_range(vocabulary: seqio.Vocabulary, ids: list[int]) -> None:
    _expect("The ids outside vocab_size", [id for id in ids if not 0 <= id < vocabulary.vocab_size], [])


def _listed(tensor: Any) -> Any:
    if tensor.shape.rank == 0:
        value = tensor.numpy()
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else int(value)
    if tensor.dtype != tf.string and isinstance(tensor, tf.Tensor):
        return tensor.numpy().tolist()
    return [_listed(row) for row in tensor]


def _expect(what: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise AssertionError(f"{what} gave {found!r}, not {expected!r}")
