"""Records that hold ids already."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.core.identity.comparing import marked
from seqio_vocabs.objectives.base import LOSS_MASK, Example, Feature, Features, inherits, key_of, loss_mask
from seqio_vocabs.objectives.lm import Splitting
from seqio_vocabs.sources import remarks
from seqio_vocabs.sources.records import Fields, look_up
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# The label of a token without loss, in transformers.
_NO_LOSS = -100
# TRL's and transformers' names for a 1 at each token that has loss.
_MASKS = ("completion_mask", "assistant_masks")


@dataclasses.dataclass(frozen=True)
class Tokens(Splitting):
    """Records that are tokenized already. This is the objective "tokens".

    The ids become "targets" as they are, with no EOS added. An id outside the vocabulary makes a bad record. Ids with
    labels or weights are the model's whole sequence, and nothing is put before them. Others begin as a document does.

    Args:
        field: The field that holds the list of ids.
        loss_weights: A field that holds a weight for each id. It becomes the feature "loss_mask".
        labels: Whether to obey the fields that transformers and TRL write. An id then has no loss where "labels" is
            -100, or where "completion_mask" or "assistant_masks" is 0, and the examples get a "loss_mask". Shifted
            labels are refused. By default this is on if one of the first 1,000 records has an id without loss, and
            otherwise a later record that has one is refused. False ignores the fields.
        attention_mask: Whether to leave out the ids where the field "attention_mask" is 0. By default they are left
            out. False ignores the field.
        split: Whether a long example is split into several, or else truncated and counted. By default one with
            `labels` is truncated, as a conversation is, since the rest of an answer would be trained without its
            question. Any other is split.
    """

    field: str = "input_ids"
    loss_weights: str | None = None
    _: dataclasses.KW_ONLY
    labels: bool | None = None
    attention_mask: bool | None = None
    split: bool | None = None

    def _is_sequence(self, tokenizer: Tokenizer) -> bool:
        return bool(self.loss_weights or self.labels)

    def _truncates(self) -> bool:
        return bool(self.labels) if self.split is None else not self.split

    def fields(self) -> Fields:
        return {name: "any" for name in (self.field, self.loss_weights) if name}

    def _later_fields(self) -> tuple[str, ...]:
        names = (["labels", *_MASKS] if self.labels is not False else []) + (
            ["attention_mask"] if self.attention_mask is not False else []
        )
        return tuple(name for name in names if name not in self.fields())

    def fitted_to(self, records: Iterable[dict[str, Any]]) -> Self:
        """Turns `labels` and `attention_mask` on if they would change the tokens of the first `records`.

        They stay unset otherwise, so that caches from before these options existed still fit.
        """
        if not inherits(self, Tokens, "fields", "encode") or None not in (self.labels, self.attention_mask):
            return self
        found: dict[str, Any] = {}
        for record in records:
            values = {name: look_up(record, name) for name in self.fields()}
            values |= {name: record.get(name) for name in self._later_fields()}
            with contextlib.suppress(BadRecordError), remarks.collecting():
                weights, has_loss, is_real = self._masks(values, _vector(values, self.field, "iu", "whole numbers"))
                found |= {"labels": True} if weights[is_real & ~has_loss].any() else {}
                found |= {} if is_real.all() else {"attention_mask": True}
        return dataclasses.replace(self, **found) if found else self

    def _fitted_to_cache(self, settings: Mapping[str, Any]) -> Self:
        """`fitted_to` for a host that has no records, from the settings in the manifest of the Task's cache."""
        names = [name for name in ("labels", "attention_mask") if getattr(self, name) is None]
        found: dict[str, Any] = {name: True for name in names if str(settings.get(name)) == "True"}
        return dataclasses.replace(self, **found) if found else self

    def features(self, tokenizer: Tokenizer) -> Features:
        mask = loss_mask("float32" if self.loss_weights else "int32")
        return {"targets": Feature(), **({LOSS_MASK: mask} if self.loss_weights or self.labels else {})}

    def cache_key(self, tokenizer: Tokenizer) -> dict[str, Any]:
        key = {"objective": "tokens", "field": self.field, "loss_weights": self.loss_weights}
        key = key_of(self, Tokens, key, tokenizer)
        # A cache that has neither option stored has ignored those fields, so with False it fits.
        ignored = (name for name in ("labels", "attention_mask") if getattr(self, name) is False)
        return key | {name: marked(key[name], at_default=True) for name in ignored}

    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> Example | None:
        ids = _vector(record, self.field, "iu", "whole numbers")
        weights, has_loss, is_real = self._masks(record, ids)
        ids = ids[is_real]
        if len(outside := ids[(ids < 0) | (ids >= tokenizer.vocab_size)]):
            raise BadRecordError(
                f'field "{self.field}" holds the id {outside[0]}, and the vocabulary has {tokenizer.vocab_size:,} ids.',
                "Pass the vocabulary that made them. To take the loss off a token, use loss_weights.",
            )
        if not self.labels and weights[is_real & ~has_loss].any():
            raise BadRecordError(
                "its labels mask the loss of some ids, but those of the first records don't, so the Task has no loss "
                "mask.",
                "Pass Tokens(labels=True) to obey them, or labels=False to ignore them.",
            )
        mask = {LOSS_MASK: (weights * has_loss)[is_real]} if self.loss_weights or self.labels else {}
        return {"targets": ids, **mask} if len(ids) else None

    def _masks(self, record: Mapping[str, Any], ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each id: its weight, whether the labels give it loss, and whether it isn't padding."""
        weights, has_loss, is_real = np.ones(len(ids), np.int32), np.ones(len(ids), bool), np.ones(len(ids), bool)
        if self.loss_weights:
            weights = _vector(record, self.loss_weights, "iufb", "numbers")
            if len(weights) != len(ids) or not (np.isfinite(weights) & (weights >= 0)).all():
                raise BadRecordError(
                    f'field "{self.loss_weights}" isn\'t a weight of 0 or more for each of the {len(ids):,} ids.',
                    "Fix the record.",
                )
        given = {name: record[name] for name in self._later_fields() if record.get(name) is not None}
        for name in sorted(given):  # The padding comes first, since its labels don't matter.
            option = "attention_mask" if name == "attention_mask" else "labels"
            ignore = f"To ignore it, pass Tokens({option}=False)."
            # It may be a class label.
            if name == "labels" and not self.labels and not isinstance(given[name], list | np.ndarray):
                cause = 'the field "labels" isn\'t a list with a label for each id, and is left out.'
                remarks.add(remarks.Remark("left_out_fields", cause, ignore, path=(name,)))
                continue
            values = _vector(given, name, "iufb", "numbers")
            if len(values) != len(ids):
                raise BadRecordError(f'field "{name}" has {len(values):,} values for {len(ids):,} ids.', ignore)
            if name == "attention_mask":
                is_real = values != 0
            elif name == "labels" and ((values != _NO_LOSS) & (values != ids) & is_real).any():
                cause = f'field "labels" holds other values than the ids and {_NO_LOSS}, as shifted labels do.'
                raise BadRecordError(cause, f"Don't shift the labels: each belongs at the position of its id. {ignore}")
            else:
                has_loss &= values != (_NO_LOSS if name == "labels" else 0)
        return weights, has_loss, is_real


def _vector(record: Mapping[str, Any], name: str, kinds: str, words: str) -> np.ndarray:
    try:
        values = np.asarray(record[name])
    except ValueError:  # Lists of several lengths.
        values = np.zeros(())
    if values.ndim != 1 or (len(values) and values.dtype.kind not in kinds):
        raise BadRecordError(f'field "{name}" isn\'t a list of {words}.', "Fix the record, or name another field.")
    return values
