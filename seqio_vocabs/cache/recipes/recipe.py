"""All that a Task is made from, and the one answer to whether two Tasks have the same data."""

import dataclasses
from typing import Generic, Literal, Protocol, TypeVar

from seqio_vocabs.core.identity import describing
from seqio_vocabs.core.identity.comparing import Settings, always_stored
from seqio_vocabs.core.identity.describing import Description, describe, describe_plainly
from seqio_vocabs.core.once import lazy
from seqio_vocabs.migrations.streams import StreamRules
from seqio_vocabs.objectives.base import Objective, describe_shaping
from seqio_vocabs.objectives.encoding import encodes_in_graph
from seqio_vocabs.objectives.lm import LM
from seqio_vocabs.sources.source import Source
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# Stands for a setting that the user's code didn't have at its start.
ABSENT = ...


class HasTokenizer(Protocol):
    """A vocabulary, or a `Tokenizer` itself."""

    def as_tokenizer(self) -> Tokenizer: ...


SourceT = TypeVar("SourceT", bound=Source)
VocabularyT = TypeVar("VocabularyT", bound=HasTokenizer)


@dataclasses.dataclass(frozen=True)
class Identity:
    """A Task's settings, by what they decide.

    Registering a Task again compares all of them. A cache depends on the first three, and a saved iterator on four.

    Attributes:
        vocabulary: Its fingerprint.
        tokens: What else decides the cached tokens: the objective's key, the reading options and the user's steps.
        source_code: The code in a `seqio.DataSource`.
        examples: What decides the examples that are made of the tokens, and their order.
        source: Where the data lies. Data may move, so caches and iterators go by its names and contents instead.
        task: The options that decide no data, such as the metrics.
    """

    vocabulary: str
    tokens: Description
    source_code: Description
    examples: Description
    source: Description
    task: Description


@dataclasses.dataclass(frozen=True)
class Recipe(Generic[SourceT, VocabularyT]):
    """The arguments of `add_task`, checked and opened. Unlike the Task, it pickles."""

    name: str
    source: SourceT
    vocabulary: VocabularyT
    objective: Objective
    parse_special_tokens: bool | tuple[str, ...]
    allow_id_zero: bool
    shuffle_buffer_size: int | None
    cache_name: str
    stream: StreamRules
    # False on a host that has only the cache, where the objective couldn't look at the first records.
    has_seen_data: bool = True
    # Running the user's code on those records may change its state, such as a counter. These are the settings that it
    # changed, as they were before.
    code_at_start: Settings = dataclasses.field(default_factory=dict)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.as_tokenizer().parsing(self.parse_special_tokens)

    @lazy
    def id_zero(self) -> Literal["text", "padding", "special", "harmless"]:
        """How the examples can come to hold id 0, which SeqIO's converters and T5X take for padding.

        - "text": ordinary text gives it, or it ends each document.
        - "padding": it is the tokenizer's padding, which no data should hold.
        - "special": it is another special token, which a template or tokenized data may hold.
        - "harmless": they can't hold it, or the user has allowed it.
        """
        tokenizer, objective = self.tokenizer, self.objective
        if self.allow_id_zero:
            return "harmless"
        # No layout moves the pad token from 0, so a text that spells it is refused when it is met.
        if tokenizer._uses_id_zero(tokenizer.parses_special_tokens and tokenizer.pad_id != 0):
            return "text"
        if isinstance(objective, LM) and objective.end_token and objective._end_id(tokenizer) == 0:
            return "text"
        if tokenizer.pad_id == 0:
            return "padding"
        return "harmless" if encodes_in_graph(objective, tokenizer) else "special"

    def identity(self) -> Identity:
        """Taken when it is first asked for, by when Gin has bound the arguments of the user's functions."""
        return self._describe() if describing.is_anew() else self._identity

    def describe_before_running(self) -> None:
        """Takes the identity now, since running the user's code may change its state, and so its description."""
        _ = self._identity

    @lazy
    def _identity(self) -> Identity:
        return self._describe()

    def _describe(self) -> Identity:
        objective, source = self.objective, self.source
        steps, code = (self._at_start(part) for part in describe_code(source))
        keep = {"keep_fields": list(source.selection.keep_fields)} if source.selection.keep_fields else {}
        settings = {**objective.cache_key(self.tokenizer), "parse_special_tokens": self.parse_special_tokens}
        shaping = describe_shaping(objective)
        stream = {"shuffle_buffer_size": self.shuffle_buffer_size, "stream_version": self.stream.stored_version}
        settings |= always_stored(has_corrected_records=source.selection.is_corrected)
        task = {
            "cache_name": self.cache_name,
            "allow_id_zero": self.allow_id_zero,
            "stream_version": self.stream.version,
            "num_input_examples": getattr(getattr(source, "data_source", None), "_num_input_examples", None),
        }
        evaluation = describe(objective.evaluation())
        return Identity(
            self.tokenizer.fingerprint,
            Description(settings | source.read_settings() | keep | steps.settings, steps.opaque),
            code,
            Description(shaping.settings | stream, shaping.opaque),
            source.identity(),
            Description(describe_plainly(task) | evaluation.settings, evaluation.opaque),
        )

    def _at_start(self, now: Description) -> Description:
        before = {} if describing.is_anew() else self.code_at_start
        roots = {name.partition(".")[0] for name in now.settings}
        settings = now.settings | {name: value for name, value in before.items() if name.partition(".")[0] in roots}
        return Description({name: value for name, value in settings.items() if value is not ABSENT}, now.opaque)


def describe_code(source: Source) -> tuple[Description, Description]:
    """Describes the user's steps, and the source's own code."""
    steps = source.selection.preprocess
    return describe({"preprocess": steps} if steps else {}), source.code()
