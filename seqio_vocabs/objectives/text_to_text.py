"""Inputs and targets from templates over a record's fields."""

import dataclasses
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.core.ragged import Block, Flat, count
from seqio_vocabs.core.text import clean
from seqio_vocabs.objectives.base import Example, Feature, Features, Objective, encode_texts, eos_of, key_of, with_end
from seqio_vocabs.objectives.metrics import exact_match, strip_text
from seqio_vocabs.objectives.spelling import remark_on_spelled
from seqio_vocabs.sources import remarks
from seqio_vocabs.sources.records import FieldKind, Fields, from_column, look_up, to_column
from seqio_vocabs.tokenizer.markers import SpecialTokens
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# Text, and the field that follows it.
FieldTemplate = list[tuple[str, str | None]]


@dataclasses.dataclass(frozen=True)
class TextToText(Objective):
    """Inputs and targets that are filled in from a record's fields. This is the objective "text_to_text".

    Each example has "inputs" and "targets", and their texts in "inputs_pretokenized" and "targets_pretokenized". A
    feature that is too long is truncated, keeps its EOS, and is counted.

    Args:
        inputs: A template, with `{field}` for the value of a field, and `{{` or `}}` for a brace. A special token that
            is written in the template becomes that token. One that is spelled in a field's value stays text.
        targets: The template of the targets.
        ragged: The fields that hold lists of strings. A template with such a field is filled in once for each string,
            which makes a feature of rank 2, whose length is `[texts, ids]`. By default they are the fields that hold
            lists in the first record.
        inputs_eos: End the inputs in EOS. Pass False for the prompt of a decoder-only model.
        metric_fns: The Task's metrics, for `seqio.Evaluator`.
        postprocess_fn: Prepares predictions and targets for the metrics.
        targets_eos: End the targets in EOS. Pass False for choices that the model scores.
        targets_optional: Allow records that lack the fields of `targets`, as in a file to run inference on. Their
            targets are empty.

    Examples:
        >>> tokenizer = sv.Tokenizer.load(sv.tasks.DEMO_TOKENIZER)
        >>> answering = sv.TextToText(inputs="question: {question}", targets="{answer}")
        >>> answering.encode({"question": "Who walks sideways?", "answer": "a crab"}, tokenizer)["inputs_pretokenized"]
        'question: Who walks sideways?'
    """

    inputs: str = "{inputs}"
    targets: str = "{targets}"
    ragged: Sequence[str] | None = None
    inputs_eos: bool = True
    metric_fns: Sequence[Callable[..., Mapping[str, Any]]] = (exact_match,)
    postprocess_fn: Callable[..., Any] | None = strip_text
    targets_eos: bool = True
    targets_optional: bool = dataclasses.field(default=False, kw_only=True)

    def _templates(self) -> dict[str, FieldTemplate]:
        """Returns both templates, parsed."""
        parsed = {}
        for name, template in ("inputs", self.inputs), ("targets", self.targets):
            try:
                parts = list(string.Formatter().parse(template))
                if any(field == "" or form or conversion for _, field, form, conversion in parts):
                    raise ValueError("only the form {field} is supported")
            except ValueError as error:
                raise DataError(f"The template {template!r} is wrong: {error}.", "Write {{ for a brace.") from None
            parsed[name] = [(text, field) for text, field, _, _ in parts]
        return parsed

    def _list_in(self, template: FieldTemplate) -> str | None:
        """Returns the template's field that holds a list of strings, if it has one."""
        lists = {field for _, field in template if field and field in (self.ragged or ())}
        if len(lists) > 1:
            raise DataError(
                f"A template has several lists, in the fields {sorted(lists)}.",
                "Use at most one such field in each template.",
            )
        return next(iter(lists), None)

    def fields(self) -> Fields:
        names = [field for parts in self._templates().values() for _, field in parts if field]
        if not names:
            raise DataError(f"The template {self.inputs!r} names no field.", "Write one in braces, as in '{question}'.")
        optional = self._optional_fields()
        return {name: "optional" if name in optional else self._kind_of(name) for name in names}

    def _kind_of(self, field: str) -> FieldKind:
        return "texts" if field in (self.ragged or ()) else "value"

    def _optional_fields(self) -> set[str]:
        inputs, targets = ({field for _, field in parts if field} for parts in self._templates().values())
        return targets - inputs if self.targets_optional else set()

    def fitted_to(self, records: Iterable[dict[str, Any]]) -> Self:
        if self.ragged is not None:
            return self
        first = next(iter(records), {})
        return dataclasses.replace(self, ragged=tuple(f for f in self.fields() if isinstance(look_up(first, f), list)))

    def features(self, tokenizer: Tokenizer) -> Features:
        eos_of(tokenizer)
        ends = {"inputs": self.inputs_eos, "targets": self.targets_eos}
        return {name: Feature(ends[name], 1 + bool(self._list_in(parts))) for name, parts in self._templates().items()}

    def encoded_features(self, tokenizer: Tokenizer) -> Features:
        features = self.features(tokenizer)
        texts = {name: features[name].rank - 1 for name in self._templates()}
        return {**features, **{f"{n}_pretokenized": Feature(False, rank, "string", False) for n, rank in texts.items()}}

    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> Example | None:
        example: Example = {}
        optional = self._optional_fields()
        given = {
            name: self._as_text(name, record[name], tokenizer) for name in optional if record.get(name) is not None
        }
        if lacking := sorted(optional - given.keys()) if given else []:
            raise BadRecordError(
                f'no field "{lacking[0]}", though it has the rest of its target.',
                "Give the record all the fields of its target, or none.",
            )
        record = record | given
        for (name, template), ends in zip(self._templates().items(), (self.inputs_eos, self.targets_eos), strict=True):
            listed = self._list_in(template)
            if name == "targets" and optional and not given:
                example[name], example[f"{name}_pretokenized"] = [], [] if listed else ""
                continue
            records = [record | {listed: item} for item in record[listed]] if listed else [record]
            texts = ["".join(text + (one[field] if field else "") for text, field in template) for one in records]
            flat, lengths = self._encode_filled(template, records, texts, tokenizer, ends)
            ids = np.split(flat, np.cumsum(lengths))[:-1]
            example[name], example[f"{name}_pretokenized"] = (ids, texts) if listed else (ids[0], texts[0])
        return example

    def _writes_markers(self, tokenizer: Tokenizer) -> bool:
        """Whether a template has a special token, while those that the fields spell must stay text."""
        texts = (text for template in self._templates().values() for text, _ in template)
        return not tokenizer.parses_special_tokens and any(
            map(tokenizer._tables.shared(SpecialTokens).any.search, texts)
        )

    def _encode_filled(
        self,
        template: FieldTemplate,
        records: Iterable[Mapping[str, Any]],
        texts: Sequence[Any],
        tokenizer: Tokenizer,
        ends: bool,
    ) -> Flat:
        """`texts` are the template, filled in from each of `records`."""
        if not self._writes_markers(tokenizer):
            return encode_texts(texts, tokenizer, ends)
        special = tokenizer._tables.shared(SpecialTokens)
        kept, rows = special.among(tokenizer.kept_markers), []
        written = [(special.any.split(text), field) for text, field in template]
        for record in records:
            row = [""]
            for parts, field in written:
                value = kept.split(clean(record[field], tokenizer.max_document_bytes) if field else "")
                remark_on_spelled(marker for text in value[::2] for marker in special.any.findall(text))
                for first, *others in parts, value:
                    row[-1] += first
                    row += others
            rows.append(row)
        return with_end(special.encode(rows, tokenizer.encode_flat), eos_of(tokenizer) if ends else None)

    def _as_text(self, field: str, value: Any, tokenizer: Tokenizer) -> Any:
        """An optional field's value, checked and converted as the source does it for the others."""
        kind = self._kind_of(field)
        return from_column(to_column(field, value, kind, tokenizer.max_document_bytes), kind)

    def _encode_block(self, block: Block, tokenizer: Tokenizer) -> Block:
        """Does what `encode` does, for a whole block at once."""
        encoded: Block = {}
        for (name, template), ends in zip(self._templates().items(), (self.inputs_eos, self.targets_eos), strict=True):
            listed = self._list_in(template)
            outer, rows = block[listed][1:] if listed else [], np.arange(count(block))
            rows = np.repeat(rows, outer[0]) if listed else rows
            texts = np.full(len(rows), b"", object)
            for text, field in template:
                texts += np.array([text.encode()], object)
                if field:
                    texts += block[field][0] if field == listed else block[field][0][rows]
            records = _records_in(block, template, listed, rows)
            ids, lengths = self._encode_filled(template, records, texts.tolist(), tokenizer, ends)
            encoded |= {name: [ids, *outer, lengths], f"{name}_pretokenized": [texts, *outer]}
        return encoded

    def cache_key(self, tokenizer: Tokenizer) -> dict[str, Any]:
        key = {
            "objective": "text_to_text",
            "inputs": self.inputs,
            "targets": self.targets,
            "inputs_eos": self.inputs_eos,
        }
        key |= {"special tokens in the templates": True} if self._writes_markers(tokenizer) else {}
        return key_of(self, TextToText, key | ({} if self.targets_eos else {"targets_eos": False}), tokenizer)

    def evaluation(self) -> dict[str, Any]:
        return {"metric_fns": list(self.metric_fns), "postprocess_fn": self.postprocess_fn}


def _records_in(
    block: Block, template: FieldTemplate, listed: str | None, rows: np.ndarray
) -> Iterator[dict[str, Any]]:
    """The values for each text of a template. `rows` says which record each text belongs to."""
    for index, row in enumerate(rows.tolist()):
        remarks.turn_to(row)
        yield {field: block[field][0][index if field == listed else row] for _, field in template if field}
