"""A batch as the arguments of a causal model of transformers. PyTorch is imported only when it is called."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import DataError

# The label of a token without loss.
_NO_LOSS = -100
_INPUTS, _TARGETS, _WEIGHTS = "decoder_input_tokens", "decoder_target_tokens", "decoder_loss_weights"


def as_transformers(batch: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Turns a batch into the arguments of a causal language model of transformers. It needs PyTorch.

    `model(**sv.as_transformers(batch)).loss` is the mean loss over the batch, in which the documents of a packed row
    don't attend to each other. Pass no other arguments: transformers separates documents by "position_ids", but only
    without an attention mask and without a key-value cache. Attention is causal, also over an example's inputs.

    Args:
        batch: A batch, a row, or a list of rows. So this function can be a `DataLoader`'s `collate_fn`.

    Returns:
        A dict with "input_ids", "position_ids" and "use_cache"; the targets as "shift_labels", which transformers
        doesn't shift again, and one place later as "labels"; and the sequence boundaries that FlashAttention takes.
        Tags and kept fields are left out, since a model takes none.

    Raises:
        DataError: The rows aren't those of a decoder-only model, or have a loss weight other than 0 and 1.
    """
    rows = [batch] if isinstance(batch, Mapping) else list(batch)
    names = rows[0].keys() if rows else ()
    if _TARGETS not in names or "encoder_input_tokens" in names:
        raise DataError(
            f"as_transformers takes the rows of a decoder-only model, and these have {sorted(names) or 'no features'}.",
            "For a Task that has inputs, pass decoder_only=True. Under Trainer, set remove_unused_columns=False.",
        )

    def feature(name: str) -> np.ndarray:
        return np.concatenate([np.atleast_2d(np.asarray(row[name])) for row in rows])

    inputs, weights = feature(_INPUTS), feature(_WEIGHTS)
    if ((weights != 0) & (weights != 1)).any():
        raise DataError(
            "The loss of transformers can't take a weight other than 0 and 1.",
            f"Take the weights out of the data, or compute the loss from the logits and {_WEIGHTS} yourself.",
        )
    targets = np.where(weights != 0, feature(_TARGETS), _NO_LOSS)
    # The padding at a row's end is a segment too.
    segments = feature("decoder_segment_ids") if "decoder_segment_ids" in names else np.ones_like(inputs)
    starts = np.flatnonzero(np.diff(segments, prepend=-1))
    bounds = np.append(starts, inputs.size)
    lengths = np.diff(bounds)
    arrays = {
        "input_ids": inputs,
        "position_ids": (np.arange(inputs.size) - np.repeat(starts, lengths)).reshape(inputs.shape),
        # A model computes a loss only if it has "labels". They have no place for a row's last target.
        "labels": np.pad(targets[:, :-1], [(0, 0), (1, 0)], constant_values=_NO_LOSS),
        "shift_labels": targets,
    }
    torch = importlib.import_module("torch")
    return {
        **{name: torch.from_numpy(values.astype(np.int64)) for name, values in arrays.items()},
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.from_numpy(bounds.astype(np.int32))),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
        "use_cache": False,
    }
