"""Lets a feature converter know which Tasks a dataset of examples came from. SeqIO gives it only the dataset."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from seqio_vocabs.objectives.packing.framing import ExampleKind
from seqio_vocabs.seqio_adapters.stream.batches import Dataset
from seqio_vocabs.seqio_adapters.stream.saved_iterators import chain_of

_PROVENANCE = "_seqio_vocabs_provenance"
# In a Mixture of conversations and plain documents, the feature that tells them apart.
IS_SEQUENCE = "is_sequence"


class TaskFacts(NamedTuple):
    name: str
    kind: ExampleKind
    # Is told who is about to take id 0 for padding. It raises an error now, or has the stream raise one at such an id.
    forbid_id_zero: Callable[[str], None]


class Provenance(NamedTuple):
    tasks: Callable[[], list[TaskFacts]]
    lengths: Mapping[str, Any] | None
    # Gives the same examples at other lengths.
    read_again: Callable[[Mapping[str, Any]], Dataset]


def recording(get_dataset: Callable[..., Dataset], facts_of: Callable[[Any], list[TaskFacts]]) -> Any:
    """Wraps the `get_dataset` of a Task or a Mixture. It adds no op, and `facts_of` runs only if a converter asks."""

    @functools.wraps(get_dataset)
    def recorded(self: Any, sequence_length: Any = None, *args: Any, **kwargs: Any) -> Dataset:
        dataset = get_dataset(self, sequence_length, *args, **kwargs)
        again = lambda lengths: recorded(self, lengths, *args, **kwargs)  # noqa: E731
        setattr(dataset, _PROVENANCE, Provenance(lambda: facts_of(self), sequence_length, again))
        return dataset

    return recorded


def provenances_of(examples: Dataset) -> list[Provenance]:
    """Those of the Tasks and Mixtures behind a dataset, through any steps that the user has added."""
    return [getattr(one, _PROVENANCE) for one in chain_of(examples, _PROVENANCE) if hasattr(one, _PROVENANCE)]


def tasks_of(examples: Dataset) -> list[TaskFacts]:
    return [task for provenance in provenances_of(examples) for task in provenance.tasks()]


def read_again(examples: Dataset, lengths: Mapping[str, Any]) -> Dataset | None:
    """The same examples at other lengths, or None if the dataset isn't straight from a Task or a Mixture."""
    return getattr(examples, _PROVENANCE).read_again(lengths) if hasattr(examples, _PROVENANCE) else None
