"""A batch as the arguments of a model of transformers. PyTorch is imported only when it is called."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.trainers import transformers_probe
from seqio_vocabs.trainers.transformers_rows import (
    ENCODER,
    TARGETS,
    DecoderRows,
    ModelNeeds,
    for_decoder,
    for_encoder_decoder,
)

RowsOrBatch = Mapping[str, Any] | Sequence[Mapping[str, Any]]
# A batch that grows to more times its size than this gives a warning.
_MOST_GROWTH = 4


def as_transformers(batch: RowsOrBatch, model: Any = None) -> dict[str, Any]:
    """Turns a batch into the arguments of a causal or encoder-decoder model of transformers. It needs PyTorch.

    `model(**sv.as_transformers(batch, model)).loss` is the mean loss that the batch's documents have when each is run
    alone. Pass no other arguments. A decoder's attention is causal, also over an example's inputs.

    The first call runs the model on a few tiny rows, to see whether packed documents stay apart in it. It then gets
    packed rows, one flat row, or a row for each document. So the shapes may differ from the batch's.

    Args:
        batch: A batch, a row, or a list of rows.
        model: The model, on its device. Without it, each document gets a row, which is slower and may be one token
            longer. That is wrong for the decoder of an encoder-decoder used alone, such as `BartForCausalLM`, which
            doesn't shift its labels.

    Returns:
        A dict of tensors on the CPU, and of numbers, with "input_ids" and "labels". A batch that is all filler has
        the loss 0, through "num_items_in_batch" or, for a model that ignores that, a hook that is added to it. Tags and
        kept fields are left out, since a model takes none.

    Raises:
        DataError: The rows are those of another kind of model, or have a loss weight other than 0 and 1.
    """
    return _convert(None if model is None else transformers_probe.needs_of(model), batch)


def collator(model: Any) -> Callable[[RowsOrBatch], dict[str, Any]]:
    """Returns `as_transformers` for this model, as a `DataLoader`'s `collate_fn` or `Trainer`'s `data_collator`.

    Its pickle doesn't hold the model, so workers can take it.

    Args:
        model: The model, on its device, and with any adapters already added.
    """
    return functools.partial(_convert, transformers_probe.needs_of(model))


def _convert(known: ModelNeeds | None, batch: RowsOrBatch) -> dict[str, Any]:
    rows, needs = [batch] if isinstance(batch, Mapping) else list(batch), known or ModelNeeds()
    names = rows[0].keys() if rows else ()
    if TARGETS not in names:
        raise DataError(
            f"as_transformers takes the rows of a language model, and these have {sorted(names) or 'no features'}.",
            "Under Trainer, set remove_unused_columns=False.",
        )
    if needs.is_encoder_decoder not in (None, ENCODER in names):
        raise DataError(
            f"The model has {'an' if needs.is_encoder_decoder else 'no'} encoder, and the rows are for the other kind.",
            "Use an objective with inputs, without decoder_only=True."
            if needs.is_encoder_decoder
            else "Open the dataset with decoder_only=True.",
        )
    wanted = (name for name in names if name.startswith(("encoder_", "decoder_")))
    features = {name: np.concatenate([np.atleast_2d(np.asarray(row[name])) for row in rows]) for name in wanted}
    if ENCODER in names:
        return _as_tensors(for_encoder_decoder(features, needs), features[ENCODER].size)
    decoder_rows = DecoderRows.of(features)
    if getattr(transformers_probe.accelerate_state().get("parallelism_config"), "cp_enabled", False):
        needs = _for_context_parallelism(decoder_rows, needs)
    elif known is None and decoder_rows.are_shared:
        warnings.warn(
            "Packed documents would see each other in some models, so as_transformers gives each a row of its own. "
            "That takes more time and memory. To keep the rows packed where that is right, pass the model too, or use "
            "collator(model).",
            stacklevel=3,
        )
    return _as_tensors(for_decoder(decoder_rows, needs), decoder_rows.inputs.size)


def _as_tensors(arguments: dict[str, Any], batch_tokens: int) -> dict[str, Any]:
    if arguments["input_ids"].size > _MOST_GROWTH * batch_tokens:
        warnings.warn(
            f"With a row for each document, a batch has become over {_MOST_GROWTH} times as large, and a later one may "
            f"not fit in memory. To bound that, open the dataset with max_segments={_MOST_GROWTH - 1}.",
            stacklevel=4,
        )
    return transformers_probe.as_tensors(arguments)


def _for_context_parallelism(rows: DecoderRows, needs: ModelNeeds) -> ModelNeeds:
    """That cuts each row into equal parts, so the rows keep their shape."""
    if rows.are_shared:
        raise DataError(
            "accelerate's context parallelism drops the attention mask, so a row's documents would see each other.",
            "Open the dataset with packing=None, or with max_segments=1.",
        )
    return needs._replace(arrangement="packed rows", longest_row=rows.inputs.shape[1], chunk=None)
