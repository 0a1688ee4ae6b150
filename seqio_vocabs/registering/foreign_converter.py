"""Warns where a converter of SeqIO's is about to drop a Task's loss mask."""

import inspect
import warnings
from collections.abc import Collection

import seqio

from seqio_vocabs.converters.classes import Converter
from seqio_vocabs.objectives.base import LOSS_MASK


def warn_if_mask_is_dropped(owner: str, features: Collection[str]) -> None:
    """Warns if the converter would drop the mask. A Task can see its converter only in `seqio.get_dataset`'s frame."""
    frame, asking = (
        inspect.currentframe() if LOSS_MASK in features else None,
        inspect.unwrap(seqio.get_dataset).__code__,
    )
    while frame and frame.f_code is not asking:
        frame = frame.f_back
    converter = frame and frame.f_locals["feature_converter"]
    if not converter or isinstance(converter, Converter | seqio.PassThroughFeatureConverter):
        return
    if LOSS_MASK not in {*converter.TASK_FEATURES, *converter._passthrough_features}:
        warnings.warn(
            f"{owner} has a {LOSS_MASK}, which {type(converter).__module__}.{type(converter).__name__} doesn't take, "
            "so every token would have loss. Use seqio_vocabs' LMFeatureConverter or DecoderFeatureConverter.",
            stacklevel=1,
        )
