"""A row under the names that MaxText gives its features."""

from collections.abc import Mapping

import numpy as np

from seqio_vocabs.core.errors import DataError


def as_maxtext(row: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames the features of a row or a batch to those that MaxText takes.

    Args:
        row: A packed row of a language model, or a batch of such rows.

    Returns:
        A dict with "inputs" and "targets", each with its "_position" and "_segmentation". A target without loss gets
        segment 0, which is how MaxText masks it.

    Raises:
        DataError: The rows aren't a language model's packed rows, or have a loss weight other than 0 and 1.

    Examples:
        >>> rows = sv.open_dataset("cache/web", {"targets": 64}, batch_size=8)
        >>> sv.as_maxtext(rows.batch(0))["targets_segmentation"].shape
        (8, 64)
    """
    if "decoder_segment_ids" not in row or "encoder_input_tokens" in row or "decoder_causal_attention" in row:
        raise DataError(
            "MaxText takes a language model's packed rows.",
            "Open a dataset of targets alone, with packing, or use LMFeatureConverter with pack=True.",
        )
    segments, positions, weights = (row[f"decoder_{name}"] for name in ("segment_ids", "positions", "loss_weights"))
    if ((weights != 0) & (weights != 1)).any():
        raise DataError("MaxText can't take a loss weight other than 0 and 1.", "Take the weights out of the data.")
    return {
        "inputs": row["decoder_input_tokens"],
        "inputs_position": positions,
        "inputs_segmentation": segments,
        "targets": row["decoder_target_tokens"],
        "targets_position": positions,
        "targets_segmentation": segments * (weights != 0),
    }
