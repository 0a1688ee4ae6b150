"""What a Task makes of its records. Each objective is two steps, with the cache between them."""

import abc
import dataclasses
import hashlib
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import gin
import seqio
import tensorflow as tf

from seqio_vocabs.callbacks import call_python
from seqio_vocabs.data import chat, denoising, preprocessors
from seqio_vocabs.data.batches import Batch, Dataset, map_batches, size_of, to_batches, to_examples
from seqio_vocabs.data.chat_template import Template, choose_template
from seqio_vocabs.data.metrics import exact_match, strip_text
from seqio_vocabs.data.records import Fields
from seqio_vocabs.data.tokens import Truncation, append_eos
from seqio_vocabs.errors import DataError
from seqio_vocabs.rows import Rows
from seqio_vocabs.vocabularies.simple import PassThroughVocabulary
from seqio_vocabs.vocabularies.tokenizer import TokenizerVocabulary

Features = dict[str, seqio.Feature]
Lengths = Mapping[str, Any] | None
Tokenizer = Callable[[Batch], Batch]
LOSS_MASK = "loss_mask"


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    # Whether a long example loses tokens, where the others split it.
    _truncates: ClassVar[bool] = False

    @abc.abstractmethod
    def _fields(self) -> Fields:
        """What is read of each record."""

    @abc.abstractmethod
    def _features(self, vocabulary: TokenizerVocabulary) -> Features:
        """The Task's output features. Refuses a vocabulary that doesn't serve."""

    @abc.abstractmethod
    def _tokenizer(self, vocabulary: TokenizerVocabulary, parse_special_tokens: bool) -> Tokenizer:
        """From a batch of records to what the cache holds: nothing random, and nothing that depends on a length."""

    @abc.abstractmethod
    def _token_settings(self, vocabulary: TokenizerVocabulary) -> dict[str, Any]:
        """All of this objective that shapes the cached tokens."""

    @abc.abstractmethod
    def _shape(self, examples: Dataset, lengths: Lengths, features: Features, truncate: Truncation) -> Dataset:
        """From cached examples to the Task's."""

    def _record_check(self, vocabulary: TokenizerVocabulary) -> Callable[..., Any] | None:
        return None

    def _evaluation(self) -> dict[str, Any]:
        return {}


def _ended_features(vocabulary: TokenizerVocabulary, **add_eos: bool) -> Features:
    if vocabulary.eos_id is None:
        raise DataError(
            f"Each document ends in EOS, but the files of {vocabulary} name none. "
            "Give it eos_token, such as eos_token='[SEP]' or eos_token='<|endoftext|>'."
        )
    return {name: seqio.Feature(vocabulary, add_eos=ends) for name, ends in add_eos.items()}


@dataclasses.dataclass(frozen=True)
class _Documents(Objective):
    field: str = "text"

    def _fields(self) -> Fields:
        return {self.field: "text"}

    def _tokenizer(self, vocabulary: TokenizerVocabulary, parse_special_tokens: bool) -> Tokenizer:
        return lambda batch: {
            "targets": append_eos(vocabulary.encode_tf(batch[self.field], parse_special_tokens), vocabulary)
        }

    def _token_settings(self, vocabulary: TokenizerVocabulary) -> dict[str, Any]:
        return {"objective": "documents", "field": self.field}


@gin.configurable(module="seqio_vocabs")
@dataclasses.dataclass(frozen=True)
class LM(_Documents):
    """Language modelling: "targets" is a document and EOS. A long one is split into several examples."""

    def _features(self, vocabulary: TokenizerVocabulary) -> Features:
        return _ended_features(vocabulary, targets=True)

    def _shape(self, examples: Dataset, lengths: Lengths, features: Features, truncate: Truncation) -> Dataset:
        return preprocessors.split_tokens(examples, lengths, "targets")


@gin.configurable(module="seqio_vocabs")
@dataclasses.dataclass(frozen=True)
class SpanCorruption(_Documents):
    """T5's objective. Documents, each with its EOS, are joined and cut to windows that fill the inputs.

    Attributes:
        prefix: Text before the inputs, such as UL2's "[NLU]".
        shrink_to_fit: Shorten the windows when the targets or the sentinels wouldn't suffice, instead of refusing.
    """

    noise_density: float = 0.15
    mean_noise_span_length: float = 3.0
    prefix: str = ""
    shrink_to_fit: bool = False

    def _features(self, vocabulary: TokenizerVocabulary) -> Features:
        denoising.check_span_settings(vocabulary, self.noise_density, self.mean_noise_span_length)
        return _ended_features(vocabulary, inputs=True, targets=True)

    def _shape(self, examples: Dataset, lengths: Lengths, features: Features, truncate: Truncation) -> Dataset:
        settings = self.noise_density, self.mean_noise_span_length, self.prefix, self.shrink_to_fit
        return preprocessors.span_corruption(examples, lengths, features, *settings)


@gin.configurable(module="seqio_vocabs")
@dataclasses.dataclass(frozen=True)
class PrefixLM(_Documents):
    """A document, or each piece of a long one, is cut at a random place into inputs and targets.

    Attributes:
        prefix: Text before the inputs, such as UL2's "[S2S]".
        mean_target_share: The targets' share of a piece is uniform around this, as far as the lengths allow.
    """

    prefix: str = ""
    mean_target_share: float = 0.5

    def _features(self, vocabulary: TokenizerVocabulary) -> Features:
        return _ended_features(vocabulary, inputs=False, targets=True)

    def _shape(self, examples: Dataset, lengths: Lengths, features: Features, truncate: Truncation) -> Dataset:
        return preprocessors.prefix_lm(examples, lengths, features, self.prefix, self.mean_target_share)


@gin.configurable(module="seqio_vocabs")
@dataclasses.dataclass(frozen=True)
class TextToText(Objective):
    """Inputs and targets from templates over a record's fields. A long feature is truncated, and keeps its EOS.

    Attributes:
        inputs: Text with `{field}` for each field's value, and `{{` or `}}` for a brace. So is `targets`.
        ragged: The fields that hold lists of strings. A template with one is filled in for each of its strings, and
            makes a feature of rank 2. By default, those that are lists in the first record.
        inputs_eos: False leaves EOS off the inputs, as a decoder-only model's prompt may want.
        metric_fns: For `seqio.Evaluator`, as is `postprocess_fn`.
    """

    _truncates: ClassVar[bool] = True

    inputs: str = "{inputs}"
    targets: str = "{targets}"
    ragged: Sequence[str] | None = None
    inputs_eos: bool = True
    metric_fns: Sequence[Callable[..., Mapping[str, Any]]] = (exact_match,)
    postprocess_fn: Callable[..., Any] | None = strip_text

    def _templates(self) -> dict[str, list[tuple[str, str | None]]]:
        parsed = {}
        for name, template in ("inputs", self.inputs), ("targets", self.targets):
            try:
                parts = list(string.Formatter().parse(template))
                if any(field == "" or form or conversion for _, field, form, conversion in parts):
                    raise ValueError("only {field} is known")
            except ValueError as error:
                raise DataError(f"The template {template!r} is wrong: {error}. Write {{{{ for a brace.") from None
            parsed[name] = [(text, field) for text, field, _, _ in parts]
        return parsed

    def _fields(self) -> Fields:
        names = [field for parts in self._templates().values() for _, field in parts if field]
        if not names:
            raise DataError(f"The template {self.inputs!r} names no field. Write one in braces, as in '{{question}}'.")
        return {name: "texts" if name in (self.ragged or ()) else "value" for name in names}

    def _features(self, vocabulary: TokenizerVocabulary) -> Features:
        features = _ended_features(vocabulary, inputs=self.inputs_eos, targets=True)
        for name, parts in self._templates().items():
            lists = {field for _, field in parts if field} & set(self.ragged or ())
            if len(lists) > 1:
                raise DataError(f"The template of the {name} has several lists, {sorted(lists)}. Keep one.")
            features[name] = dataclasses.replace(features[name], rank=1 + len(lists))
        return features

    def _tokenizer(self, vocabulary: TokenizerVocabulary, parse_special_tokens: bool) -> Tokenizer:
        features = self._features(vocabulary)

        def tokenize(batch: Batch) -> Batch:
            tokenized = {}
            for name, parts in self._templates().items():
                text = self._fill(parts, batch)
                ids = vocabulary.encode_tf(text, parse_special_tokens)
                tokenized[name] = append_eos(ids, vocabulary) if features[name].add_eos else ids
                tokenized[f"{name}_pretokenized"] = text
            return tokenized

        return tokenize

    def _fill(self, parts: list[tuple[str, str | None]], batch: Batch) -> tf.Tensor | tf.RaggedTensor:
        listed = next((batch[field] for _, field in parts if field and field in (self.ragged or ())), None)
        records = tf.range(size_of(batch)) if listed is None else listed.value_rowids()
        pieces = [tf.fill(tf.shape(records), "")]
        for text, field in parts:
            pieces.append(text)
            if field:
                pieces.append(listed.values if batch[field] is listed else tf.gather(batch[field], records))
        return tf.strings.join(pieces) if listed is None else listed.with_values(tf.strings.join(pieces))

    def _token_settings(self, vocabulary: TokenizerVocabulary) -> dict[str, Any]:
        return {
            "objective": "text_to_text",
            "inputs": self.inputs,
            "targets": self.targets,
            "inputs_eos": self.inputs_eos,
        }

    def _shape(self, examples: Dataset, lengths: Lengths, features: Features, truncate: Truncation) -> Dataset:
        if not lengths:
            return examples
        keeps_eos = {name: feature.add_eos for name, feature in features.items()}
        return to_examples(map_batches(to_batches(examples), lambda batch: truncate(batch, lengths, keeps_eos)))

    def _evaluation(self) -> dict[str, Any]:
        return {"metric_fns": list(self.metric_fns), "postprocess_fn": self.postprocess_fn}


@gin.configurable(module="seqio_vocabs")
@dataclasses.dataclass(frozen=True)
class Chat(Objective):
    """A conversation through a chat template: "targets", and a "loss_mask" that is 1 on the assistant's turns.

    Attributes:
        template: "chatml", or the text of a Jinja template. By default the tokenizer's own.
    """

    _truncates: ClassVar[bool] = True

    field: str = "messages"
    template: str | None = None

    def _fields(self) -> Fields:
        return {self.field: "messages"}

    def _template(self, vocabulary: TokenizerVocabulary) -> Template:
        return choose_template(vocabulary._runner.spec, self.template)

    def _record_check(self, vocabulary: TokenizerVocabulary) -> Template:
        return self._template(vocabulary)

    def _features(self, vocabulary: TokenizerVocabulary) -> Features:
        self._template(vocabulary)
        # An output feature, since a Mixture drops all others.
        mask = seqio.Feature(PassThroughVocabulary(2, None), add_eos=False)
        return {"targets": seqio.Feature(vocabulary, add_eos=False), LOSS_MASK: mask}

    def _tokenizer(self, vocabulary: TokenizerVocabulary, parse_special_tokens: bool) -> Tokenizer:
        spec, max_bytes = vocabulary._runner.spec, vocabulary._max_document_bytes
        encode = chat.shared_encoder(spec, self._template(vocabulary), parse_special_tokens, max_bytes)

        def tokenize(batch: Batch) -> Batch:
            ids, mask, lengths = call_python(encode.__call__, [batch[self.field]], [tf.int32] * 3)
            return {
                "targets": Rows.from_lengths(ids, lengths).ragged(),
                LOSS_MASK: Rows.from_lengths(mask, lengths).ragged(),
            }

        return tokenize

    def _token_settings(self, vocabulary: TokenizerVocabulary) -> dict[str, Any]:
        template = hashlib.sha256(self._template(vocabulary).text.encode()).hexdigest()[:16]
        return {"objective": "chat", "field": self.field, "template": f"sha256:{template}"}

    def _shape(self, examples: Dataset, lengths: Lengths, features: Features, truncate: Truncation) -> Dataset:
        if not lengths or not lengths.get("targets"):
            return examples
        both = dict.fromkeys(features, lengths["targets"])
        return to_examples(map_batches(to_batches(examples), lambda batch: truncate(batch, both, {"targets": False})))


OBJECTIVES: dict[str, Callable[[], Objective]] = {
    "lm": LM,
    "span_corruption": SpanCorruption,
    "prefix_lm": PrefixLM,
    "text_to_text": TextToText,
    "chat": Chat,
}
