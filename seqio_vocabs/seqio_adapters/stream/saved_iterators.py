"""Makes a saved iterator know what it was reading, and refuses to restore it into anything else.

tf.data restores whatever fits the chain of ops, and has no place for our settings that wouldn't change the chain. So
our datasets carry marks, and the iterator's methods for saving and restoring are wrapped: the marks' settings go after
tf.data's own state. That happens when the first stream is made. An iterator over a dataset without marks is left as it
is.
"""

import dataclasses
import json
import math
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from seqio_vocabs.core.errors import DataError, Error, remember
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.core.once import once
from seqio_vocabs.migrations import streams

FORMAT_VERSION = 2
_MARKS = "_seqio_vocabs_marks"
_WATCH = "_seqio_vocabs_watch"
_STATE = "_STATE"
_SAVING = ("_serialize_to_tensors", "_restore_from_tensors", "_save", "_restore")
_TESTED_TENSORFLOW = "2.20 to 2.22"


class OuterState(Protocol):
    """State that belongs to a run, but that tf.data doesn't save with the iterator."""

    def save(self) -> bytes: ...
    def restore(self, state: bytes) -> None: ...


@dataclasses.dataclass
class Mark:
    """What one step of a stream adds to a saved iterator, and checks while it is read."""

    # Such as "Task squad". It only goes into messages.
    owner: str
    # Gives the settings to store or to compare, when an iterator is saved or restored.
    settings: Callable[[], comparing.Settings] = dict
    # Whether an iterator that was saved without any settings goes on in the right place here.
    restores_without_settings: bool = True
    outer_state: OuterState | None = None
    # Called now and then while the iterator is read, and at its end. It raises an error if the data has changed.
    check: Callable[[], None] | None = None
    # For a DataLossError out of the dataset: the error of ours that says which file it is, if it is one of this mark's.
    explain_loss: Callable[[], Error | None] | None = None


def mark(dataset: tf.data.Dataset, new: Mark) -> tf.data.Dataset:
    _wrap_iterator()
    setattr(dataset, _MARKS, (*getattr(dataset, _MARKS, ()), new))
    return dataset


def _marks_of(iterator: Any) -> list[Mark]:
    return marks_in(getattr(iterator, "_dataset", None)) if tf.executing_eagerly() else []


def marks_in(last: tf.data.Dataset | None) -> list[Mark]:
    return [mark for dataset in chain_of(last) for mark in getattr(dataset, _MARKS, ())]


def chain_of(last: tf.data.Dataset | None, ends_at: str = "") -> Iterator[tf.data.Dataset]:
    """A dataset and all that it is made of, but not what lies behind one that has the attribute `ends_at`."""
    seen, pending = set(), [last]
    while pending:
        if (dataset := pending.pop()) is not None and id(dataset) not in seen:
            seen.add(id(dataset))
            yield dataset
            pending += () if hasattr(dataset, ends_at) else reversed(dataset._inputs())


def _with_settings(save: Callable[[], tf.Tensor], marks: Sequence[Mark]) -> tf.Tensor:
    def outer_states() -> list[bytes]:
        return [mark.outer_state.save() for mark in marks if mark.outer_state]

    record = json.dumps(
        {"format_version": FORMAT_VERSION, "facts": comparing.as_json([mark.settings() for mark in marks])}
    )
    after = outer_states()
    # Threads read ahead meanwhile, and may start an epoch between the two saves. They stop once their buffers are full.
    while True:
        before, state, after = after, save(), outer_states()
        if before == after:
            break
    extra = tf.raw_ops.OptionalFromValue(components=[tf.constant([zlib.compress(record.encode()), *after])])
    return tf.stack([*tf.unstack(state), extra])


def _restore_checked(restore: Callable[[tf.Tensor], Any], state: tf.Tensor, marks: Sequence[Mark]) -> Any:
    *of_tf_data, last = tf.unstack(state)
    try:
        (strings,) = tf.raw_ops.OptionalGetValue(optional=last, output_types=[tf.string], output_shapes=[[None]])
    except tf.errors.InvalidArgumentError:
        streams.check_unnumbered(all(mark.restores_without_settings for mark in marks))
        return restore(state)
    data, *outer_states = strings.numpy().tolist()
    record = json.loads(zlib.decompress(data))
    if record["format_version"] > FORMAT_VERSION:
        raise DataError("This iterator was saved by a newer seqio-vocabs.", "Upgrade seqio-vocabs here.")
    _compare(record["format_version"], record["facts"], marks)
    result = restore(tf.stack(of_tf_data))
    for outer, saved in zip((mark.outer_state for mark in marks if mark.outer_state), outer_states, strict=False):
        outer.restore(saved)
    return result


def _compare(version: int, saved: Sequence[comparing.Settings], marks: Sequence[Mark]) -> None:
    found, arguments = [], []
    for settings, mark in zip(saved, marks, strict=False):
        then, now = streams.comparable(version, settings, mark.settings)
        if then.get("part") != now.get("part"):
            break
        # The saved buffers go on, and later epochs are whole. T5X takes a new seed from the clock unless it has one.
        if (old_seed := then.pop("seed", None)) != (new_seed := now.pop("seed", None)):
            warnings.warn(
                f"{mark.owner} was saved with the seed {old_seed} and now has {new_seed}, so later epochs get a "
                "different order than if the run hadn't been interrupted.",
                stacklevel=1,
            )
        found += [f"{mark.owner}: {clause}" for clause in comparing.differences(then, now)]
        arguments += streams.arguments_to_resume(then, comparing.as_json(now))
    if [then.get("part") for then in saved] != [mark.settings().get("part") for mark in marks]:
        found.append("the Tasks, use_cached, shuffle or the converter have changed")
    if found:
        undo = f"To go on with the same rows, pass {'; and '.join(dict.fromkeys(arguments))}. Undo any other change"
        raise DataError(
            f"The saved iterator doesn't fit this dataset. {comparing.listed(list(dict.fromkeys(found)))}.",
            f"{undo if arguments else 'Undo that change'}, or start the data from its beginning without restoring the "
            "iterator.",
        )


class _Watch:
    """Runs the marks' checks for one iterator, in about a hundredth of its time."""

    def __init__(self, marks: Sequence[Mark]) -> None:
        self._marks = marks
        self.next_check = 0.0 if any(mark.check for mark in marks) else math.inf

    def check(self) -> None:
        start = time.monotonic()
        for mark in self._marks:
            if mark.check:
                mark.check()
        self.next_check = max(start + 100 * (time.monotonic() - start), self.next_check)

    def explain(self, error: tf.errors.OpError) -> None:
        for mark in self._marks if isinstance(error, tf.errors.DataLossError) else ():
            if mark.explain_loss and (explained := mark.explain_loss()):
                raise tf.errors.DataLossError(None, None, remember(explained)) from error


def _iterator_class() -> Any:
    return getattr(sys.modules.get("tensorflow.python.data.ops.iterator_ops"), "OwnedIterator", None)


@once
def _wrap_iterator() -> None:
    """These methods are private, so another version of TensorFlow may lack some. Then only what needs them fails."""
    kind = _iterator_class()
    if hasattr(kind, "_next_internal"):
        _wrap_reading(kind)
    if not (missing := [name for name in _SAVING if not hasattr(kind, name)]):
        _wrap_saving(kind)
        return
    error = DataError(
        f"An iterator over this stream can't be saved or restored with TensorFlow {tf.__version__}, whose iterator has "
        f"no {missing[0]}. Nothing would check that the data is still the same.",
        f"Install TensorFlow {_TESTED_TENSORFLOW}, or use a DeterministicDataset, which needs no saved iterator.",
    )

    def refusing(method: Callable[..., Any]) -> Callable[..., Any]:
        def refuse(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _marks_of(self):
                raise error
            return method(self, *args, **kwargs)

        return refuse

    # A `tf.train.Checkpoint` asks everything that it saves for its children.
    hooks = [name for name in (*_SAVING, "_trackable_children") if hasattr(kind, name)]
    for name in hooks:
        setattr(kind, name, refusing(getattr(kind, name)))
    if not hooks:
        warnings.warn(str(error), stacklevel=1)


def _wrap_saving(kind: Any) -> None:
    serialize, deserialize, save_as_text, restore_from_text = (getattr(kind, name) for name in _SAVING)

    def _serialize_to_tensors(self: Any) -> Any:
        marks = _marks_of(self)
        return {_STATE: _with_settings(lambda: serialize(self)[_STATE], marks)} if marks else serialize(self)

    def _restore_from_tensors(self: Any, restored_tensors: Any) -> Any:
        if not (marks := _marks_of(self)):
            return deserialize(self, restored_tensors)
        return _restore_checked(lambda state: deserialize(self, {_STATE: state}), restored_tensors[_STATE], marks)

    def _save(self: Any) -> Any:
        """`NumpyIterator.save`, which gives the same state as text."""
        if not _marks_of(self):
            return save_as_text(self)
        parts = [tf.io.serialize_tensor(part) for part in tf.unstack(_serialize_to_tensors(self)[_STATE])]
        return tf.strings.join([tf.io.encode_base64(part) for part in parts], ",")

    def _restore(self: Any, state: Any) -> Any:
        if not _marks_of(self):
            return restore_from_text(self, state)
        parts = [tf.io.parse_tensor(part, tf.variant) for part in tf.io.decode_base64(tf.strings.split(state, ","))]
        return _restore_from_tensors(self, {_STATE: tf.stack(parts)})[0]

    for method in _serialize_to_tensors, _restore_from_tensors, _save, _restore:
        setattr(kind, method.__name__, method)


def _wrap_reading(kind: Any) -> None:
    get_next = kind._next_internal

    def _next_internal(self: Any) -> Any:
        if (watch := vars(self).get(_WATCH)) is None:
            watch = vars(self)[_WATCH] = _Watch(_marks_of(self))
        try:
            element = get_next(self)
        except tf.errors.OpError as error:
            watch.check()
            watch.explain(error)
            raise
        if time.monotonic() > watch.next_check:
            watch.check()
        return element

    kind._next_internal = _next_internal
