"""Finds the format of a stream's rows, from the Tasks that its examples came from."""

import warnings
from collections.abc import Mapping

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.objectives.packing.format import RowFormat, RowSettings
from seqio_vocabs.objectives.packing.framing import ExampleKind, row_format
from seqio_vocabs.seqio_adapters.stream.batches import Dataset
from seqio_vocabs.seqio_adapters.stream.id_zero import T5X
from seqio_vocabs.seqio_adapters.stream.provenance import IS_SEQUENCE, TaskFacts, provenances_of, read_again, tasks_of


def format_for(settings: RowSettings, examples: Dataset, lengths: Mapping[str, int]) -> tuple[RowFormat, bool]:
    """The format, and whether the examples that have IS_SEQUENCE set must get nothing before them in spite of it."""
    tasks, features = tasks_of(examples), examples.element_spec
    kinds = {task.kind for task in tasks} or {ExampleKind()}
    if any(kind.lacks_bos for kind in kinds):  # The conversations need their BOS, whatever `start` says.
        kinds = {kind._replace(lacks_bos=True) for kind in kinds}
    format, *others = (row_format(settings, lengths, features, kind) for kind in kinds)
    is_mixed = any(other != format for other in others)
    if is_mixed:
        format, *others = (row_format(settings, lengths, features, kind._replace(is_sequence=False)) for kind in kinds)
        if IS_SEQUENCE not in features or settings.model == "EncDec" or any(other != format for other in others):
            raise DataError(
                f"The examples of {', '.join(task.name for task in tasks[:5])} begin in different ways, and the "
                "converter can't tell them apart.",
                "Mix them with add_mixture, or give the converter start='bos' or start='first_token' for all of them.",
            )
    if settings.reader == "t5x":
        check_for_t5x(format, tasks)
    return format, is_mixed and format.start == "bos"


def check_for_t5x(format: RowFormat, tasks: list[TaskFacts]) -> None:
    """T5X's models make their attention masks from the ids, and hide every id 0."""
    for task in tasks:
        task.forbid_id_zero(T5X)
    if format.text_start == 0:
        raise DataError(
            "The tokenizer begins each text with id 0, which T5X would take for padding.",
            "Load the vocabulary with t5_start_tokens=True.",
        )


def with_room_for_start(examples: Dataset, format: RowFormat, lengths: Mapping[str, int]) -> Dataset:
    """The Task has filled the lengths, so it is read again with one token less wherever `text_start` is added."""
    shorter = format.example_lengths(lengths)
    read_at = [provenance.lengths or {} for provenance in provenances_of(examples)]
    if all(
        task_lengths.get(name, lengths[name]) <= shorter[name] for task_lengths in read_at for name in format.framed
    ):
        return examples
    if (again := read_again(examples, shorter)) is not None:
        return again
    warnings.warn(
        f"The converter puts id {format.text_start} before each text, as the tokenizer's library does. So an example "
        f"that fills its length is truncated by one more token. To avoid that, read the Task at the lengths {shorter}.",
        stacklevel=1,
    )
    return examples
