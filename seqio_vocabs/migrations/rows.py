"""Rows version 1: how releases up to 0.3.0 framed an example where the user set nothing."""

from seqio_vocabs.objectives.packing.format import RowSettings


def with_first_defaults(settings: RowSettings, bos_id: int | None, pad_id: int | None) -> RowSettings:
    """The converters had SeqIO's defaults, and `open_dataset` took whatever the tokenizer called BOS."""
    start = "bos"
    if settings.reader != "open_dataset":
        bos_id = pad_id = None
    elif bos_id is None and settings.model != "EncDec":
        start = "first_token"
    return settings.filled_from({"start": start, "bos_id": bos_id or 0, "pad_id": pad_id or 0})
