"""The one rule for how an example is framed: what goes before it, and what pads its row.

It depends only on the tokenizer and on the kind of example. `open_dataset`, the converters and `preview` all ask here,
so they give a model the same sequence. docs/tasks.md states the rule as a table.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.framing import Framing
from seqio_vocabs.objectives.base import LOSS_MASK
from seqio_vocabs.objectives.packing.format import RowFormat, RowSettings


class ExampleKind(NamedTuple):
    """What the rule needs to know of a Task. The defaults give SeqIO's rows, for a Task of which nothing is known."""

    framing: Framing = Framing()
    # Whether an example is the model's whole sequence, as a conversation is, so that nothing goes before it.
    is_sequence: bool = False
    # Whether a conversation's BOS was left out because it is id 0, so that it must be put back.
    lacks_bos: bool = False
    # The id that the Task's inputs end in, if they end in EOS.
    inputs_eos: int | None = None


def row_format(
    settings: RowSettings, lengths: Mapping[str, int], features: Collection[str], kind: ExampleKind
) -> RowFormat:
    """The rows of a Task with these features. An explicit `start`, `bos_id` or `pad_id` wins over the rule."""
    format, framing = settings.unframed(lengths, features), kind.framing
    pad_id = settings.pad_id
    if pad_id is None:
        pad_id = 0 if settings.reader == "t5x" else framing.pad_id
    if settings.start == "first_token":
        start = {"bos_id": 0} if kind.lacks_bos else {"start": "first_token", "bos_id": int(settings.bos_id or 0)}
    elif settings.model == "EncDec":
        start = _for_encoder_decoder(settings, kind, is_masked=LOSS_MASK in features)
    else:
        start = _for_decoder(settings, kind)
    drops_eos = format.is_joined and settings.reader == "open_dataset" and settings.rows_version > 1
    return dataclasses.replace(format, pad_id=int(pad_id), dropped_eos=kind.inputs_eos if drops_eos else None, **start)


def _for_decoder(settings: RowSettings, kind: ExampleKind) -> dict[str, Any]:
    framing = kind.framing
    if settings.bos_id is not None:
        return {"bos_id": int(settings.bos_id)}
    if settings.start == "bos":
        return {"bos_id": _first_of(framing.document_start, framing.bos_id)}
    if framing.is_like_t5 and settings.reader != "open_dataset":
        return {"bos_id": 0}
    if kind.is_sequence or framing.document_start is None:
        # Here `bos_id` is only the first input of the padding.
        return {"start": "first_token", "bos_id": framing.document_start or 0}
    if framing.tokens_before > 1:
        raise DataError(
            f"The tokenizer's library puts {framing.tokens_before} tokens before a text, and a row can add only one.",
            "Write them into the examples yourself, and pass start='first_token'. Or pass start='bos' to add only a "
            "BOS.",
        )
    return {"bos_id": framing.document_start, "zero_is_bos": framing.document_start == 0 != framing.pad_id}


def _for_encoder_decoder(settings: RowSettings, kind: ExampleKind, is_masked: bool) -> dict[str, Any]:
    framing = kind.framing
    # T5X starts its decoder with id 0 when it generates, and T5's start tokens are there for that.
    starts_with_zero = settings.reader == "t5x" or (settings.reader == "converter" and framing.is_renumbered)
    bos_id = _first_of(settings.bos_id, *([] if starts_with_zero else [framing.decoder_start, framing.bos_id]))
    if settings.start or kind.is_sequence or is_masked:
        return {"bos_id": bos_id}
    if framing.adds_language or max(framing.tokens_before, framing.tokens_after) > 1:
        raise DataError(
            "The tokenizer's library puts more than BOS and EOS around a text, such as a language's code, which may "
            "differ between inputs and targets.",
            "Write those tokens into TextToText's templates, or use the objective 'tokens'. Then pass start='bos', "
            "with the decoder's first id as bos_id.",
        )
    # A BOS that is also the padding can't stand among the encoder's inputs.
    if framing.text_start in (None, framing.pad_id):
        return {"bos_id": bos_id}
    # A decoder that starts with the text's own first token doesn't get it a second time.
    framed = ("inputs",) if starts_with_zero or bos_id == framing.text_start else ("inputs", "targets")
    return {"bos_id": bos_id, "text_start": framing.text_start, "framed": framed}


def _first_of(*ids: int | None) -> int:
    return next((int(id) for id in ids if id is not None), 0)
