"""All that a Task is made from, and the one answer to whether two Tasks have the same data."""

import dataclasses
from typing import Any, Generic, Protocol, TypeVar

from seqio_vocabs.core.once import lazy
from seqio_vocabs.identity.describing import Description, describe, describe_members
from seqio_vocabs.objectives.base import Objective
from seqio_vocabs.sources.source import Source
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

STREAM_VERSIONS = (1, 2)
_FOR_EVALUATION = ("metric_fns", "postprocess_fn")


class HasTokenizer(Protocol):
    """A vocabulary, or a `Tokenizer` itself."""

    def as_tokenizer(self) -> Tokenizer: ...


SourceT = TypeVar("SourceT", bound=Source)
VocabularyT = TypeVar("VocabularyT", bound=HasTokenizer)


@dataclasses.dataclass(frozen=True)
class Identity:
    """Registering again compares all of this. A cache depends on the first three, and a saved iterator on four."""

    vocabulary: str
    # What else decides the tokens that are cached: the objective's key, the reading options and the user's steps.
    tokens: Description
    # The code in a `seqio.DataSource`.
    source_code: Description
    # What decides the examples that are made of the tokens, and their order.
    examples: Description
    # Where the data lies. Data may move, so caches and iterators go by its names and contents instead.
    source: Description
    task: Description


@dataclasses.dataclass(frozen=True)
class Recipe(Generic[SourceT, VocabularyT]):
    """Unlike the Task, it pickles."""

    name: str
    source: SourceT
    vocabulary: VocabularyT
    objective: Objective
    parse_special_tokens: bool
    allow_id_zero: bool
    shuffle_buffer_size: int | None
    cache_name: str
    stream_version: int = STREAM_VERSIONS[-1]
    # False on a host that has only the cache, where the objective couldn't look at the first records.
    has_seen_data: bool = True
    # Facts of the user's code that its own run on those records changed, such as a counter, as they were before.
    facts_at_start: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.as_tokenizer().parsing(self.parse_special_tokens)

    def identity(self) -> Identity:
        """Taken when it is first asked for, by when Gin has bound the arguments of the user's functions."""
        return self._identity

    @lazy
    def _identity(self) -> Identity:
        objective, source = self.objective, self.source
        steps, code = (self._at_start(part) for part in describe_code(source))
        keep = {"keep_fields": list(source.selection.keep_fields)} if source.selection.keep_fields else {}
        settings = {**objective.cache_key(self.tokenizer), "parse_special_tokens": self.parse_special_tokens}
        attributes = {name: value for name, value in vars(objective).items() if name not in _FOR_EVALUATION}
        shaping = {"shaping": type(objective).__name__, **attributes}
        shaping |= describe_members(objective, "shape", "shape_batch", "features", "too_long")
        stream = {"shuffle_buffer_size": self.shuffle_buffer_size, "stream_version": self.stream_version}
        task = {
            "cache_name": self.cache_name,
            "allow_id_zero": self.allow_id_zero,
            "num_input_examples": getattr(getattr(source, "data_source", None), "_num_input_examples", None),
            **objective.evaluation(),
        }
        return Identity(
            self.tokenizer.fingerprint,
            Description(settings | source.read_settings() | keep | steps.facts, steps.opaque),
            code,
            describe(shaping | stream),
            source.identity(),
            describe(task),
        )

    def _at_start(self, now: Description) -> Description:
        facts = {name: self.facts_at_start.get(name, fact) for name, fact in now.facts.items()}
        roots = {name.partition(".")[0] for name in facts}
        facts |= {name: fact for name, fact in self.facts_at_start.items() if name.partition(".")[0] in roots}
        return Description({name: fact for name, fact in facts.items() if fact is not ABSENT}, now.opaque)


# Among the facts at the start, one that wasn't there.
ABSENT = ...


def describe_code(source: Source) -> tuple[Description, Description]:
    """The user's steps, and the source's own code."""
    steps = source.selection.preprocess
    return describe({"preprocess": steps} if steps else {}), describe(source.code())
