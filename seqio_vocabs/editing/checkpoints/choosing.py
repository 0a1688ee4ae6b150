"""Tells which of a checkpoint's arrays have an entry for each id."""

import re
from collections.abc import Collection, Mapping

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.editing.checkpoints.base import ArrayShape
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# What T5X and transformers call an embedding or an output layer. An optimizer's state holds its parameter's name.
_KNOWN = re.compile(
    r"""(^|\.) (
        token_embedder | logits_dense | embed_tokens | tok_embeddings | word_embeddings | wte | shared | embed_in
        | embed_tokens_per_layer | embed_out | lm_head | predictions | vocab_projector | final_logits_bias
    ) (\.|$)""",
    re.VERBOSE,
)
_SURELY_OVER_IDS = re.compile(r"(^|\.)(token_embedder|logits_dense|embed_tokens\w*|word_embeddings|wte|lm_head)(\.|$)")


def choose_axes(
    shapes: Mapping[str, ArrayShape], old: Tokenizer, named: Mapping[str, int], left: Collection[str]
) -> dict[str, int]:
    """By name, the axis over the ids. A size alone proves nothing, so we or the user must know the name too."""
    if unknown := [name for name in (*named, *left) if name not in shapes]:
        raise VocabularyError(f"The checkpoint has no array {unknown[0]}.", f"It has {_largest(shapes, shapes)}.")
    sizes = {old.embedding_size, old.vocab_size}
    axes, doubtful = {}, []
    for name, shape in shapes.items():
        fitting = [axis for axis, size in enumerate(shape) if size in sizes]
        if name in left and len(fitting) == 1 and _SURELY_OVER_IDS.search(name):
            raise VocabularyError(
                f"{name} has an entry for each id, so the model wouldn't fit the new vocabulary without it.",
                f"Remove --leave {name}.",
            )
        if name in named:
            axes[name] = _named_axis(name, shape, named[name], old)
        elif name not in left and len(fitting) == 1 and _KNOWN.search(name):
            axes[name] = fitting[0]
        elif name not in left and fitting:
            doubtful.append(name)

    others = [name for name in shapes if _KNOWN.search(name) and name not in (*axes, *left, *doubtful)]
    widest = max((size for name, axis in axes.items() for size in _without(shapes[name], axis)), default=0)
    # Beside the embedding's own width, a known array with a long axis is for a vocabulary of another size.
    misfits = [name for name in others if max(shapes[name], default=0) > max(widest, old.vocab_size // 2)]
    if misfits or not (axes or doubtful):
        raise VocabularyError(
            f"The old vocabulary has {old.vocab_size:,} ids in {old.embedding_size:,} rows, which doesn't fit "
            f"{_largest(misfits or others or shapes, shapes)}.",
            "Give the old vocabulary the options that the model was trained with, such as extra_ids or embedding_size.",
        )
    if doubtful:
        raise VocabularyError(
            f"Can't tell whether, or on which axis, there is an entry for each id in {_largest(doubtful, shapes)}.",
            "For each such array, pass --carry NAME:AXIS to convert it, or --leave NAME to copy it unchanged.",
        )
    return axes


def _without(shape: ArrayShape, axis: int) -> ArrayShape:
    return shape[:axis] + shape[axis + 1 :]


def _named_axis(name: str, shape: ArrayShape, axis: int, old: Tokenizer) -> int:
    if not 0 <= axis < len(shape) or shape[axis] < old.vocab_size:
        raise VocabularyError(
            f"{name} has the shape {list(shape)}, without the old {old.vocab_size:,} ids on axis {axis}.",
            "Check the axis, which counts from 0.",
        )
    return axis


def _largest(names: Collection[str], shapes: Mapping[str, ArrayShape], most: int = 8) -> str:
    listed = sorted(names, key=lambda name: (-max(shapes[name], default=0), name))[:most]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(f"{name} {list(shapes[name])}" for name in listed) + more) or "a checkpoint with no arrays"
