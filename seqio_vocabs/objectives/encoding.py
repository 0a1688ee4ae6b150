"""Runs an objective on a block of records or of examples, and checks what comes out."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core import ragged
from seqio_vocabs.core.errors import BadRecordError, DataError, Error, VocabularyError
from seqio_vocabs.core.ragged import Block, Column
from seqio_vocabs.objectives.base import Example, ExampleList, Feature, Features, Lengths, Objective, inherits, listed
from seqio_vocabs.objectives.lm import LM, Documents
from seqio_vocabs.objectives.spelling import UnparsedMarkers
from seqio_vocabs.objectives.text_to_text import TextToText
from seqio_vocabs.sources import remarks
from seqio_vocabs.sources.records import Fields, from_column
from seqio_vocabs.sources.selection import KEPT, ORIGIN, later_values, without_later_values
from seqio_vocabs.sources.source import Source, Tally
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


def columns_of(features: Features) -> dict[str, Column]:
    return {name: Column(feature.dtype, feature.rank) for name, feature in features.items()}


def encodes_plain_text(objective: Objective) -> bool:
    """Whether `encode` is one of ours that only tokenizes strings. Those also run on a block, or in the graph."""
    if isinstance(objective, TextToText) and objective.targets_optional:
        return False
    return any(inherits(objective, kind, "fields", "encode", "encode_batch") for kind in (Documents, TextToText))


def encodes_in_graph(objective: Objective, tokenizer: Tokenizer) -> bool:
    """Whether the graph's version of `encode` will do. It parses all special tokens or none, and ends a text in EOS."""
    if not encodes_plain_text(objective) or tokenizer.kept_markers:
        return False
    if isinstance(objective, TextToText):
        return not objective._writes_markers(tokenizer)
    return not (isinstance(objective, LM) and objective.end_token)


def record_of(row: Mapping[str, Any], fields: Fields) -> dict[str, Any]:
    """What `encode` gets of a row of a source's columns."""
    values = {name: from_column(row[name], kind) for name, kind in fields.items()}
    return later_values(row.get(ORIGIN, b"")) | values


def encode_block(objective: Objective, tokenizer: Tokenizer, block: Block, source: Source, tally: Tally) -> Block:
    """From a source's columns to the objective's and the kept fields."""
    if (field := source.selection.id_field) and block[field.name][0].dtype != object:  # They come from a file of ids.
        encoded = {"targets": block[field.name], **_kept_in(block)}
        tally.dropped += len(empty := np.flatnonzero(block[field.name][1] == 0))
        return ragged.take_rows(encoded, np.flatnonzero(block[field.name][1])) if len(empty) else encoded
    encode = _encode_columns if encodes_plain_text(objective) else _encode_records
    encoded = encode(objective, tokenizer, block, source, tally)
    if not isinstance(objective, Documents) or not inherits(objective, Documents, "fields"):
        return encoded
    for index, remark in UnparsedMarkers.of(tokenizer).remarks_on(block[objective.field][0].tolist()):
        source.count_remarks(block[ORIGIN][0][index] if ORIGIN in block else b"", [remark], tally)
    has_vectors = "targets" in encoded and ragged.columns_of(encoded)["targets"].rank == 1
    if not source.selection.is_corrected or not has_vectors:
        return encoded
    ids, lengths = encoded["targets"]
    is_empty = lengths == 1
    is_empty[is_empty] = ids[np.cumsum(lengths)[is_empty] - 1] == objective._end_id(tokenizer)
    tally.dropped += int(is_empty.sum())
    return ragged.take_rows(encoded, np.flatnonzero(~is_empty)) if is_empty.any() else encoded


def _encode_columns(objective: Any, tokenizer: Tokenizer, block: Block, source: Source, tally: Tally) -> Block:
    with remarks.collecting() as collected:
        columns = objective._encode_block(block, tokenizer)
    for index, found in sorted(collected.by_record.items()):
        source.count_remarks(block[ORIGIN][0][index] if ORIGIN in block else b"", found, tally)
    return columns | _kept_in(block)


def _kept_in(block: Block) -> Block:
    return {name.removeprefix(KEPT): flat for name, flat in block.items() if name.startswith(KEPT)}


def _encode_records(objective: Objective, tokenizer: Tokenizer, block: Block, source: Source, tally: Tally) -> Block:
    fields, features, rows = objective.fields(), objective.encoded_features(tokenizer), ragged.rows_of(block)
    records, method = [record_of(row, fields) for row in rows], f"{type(objective).__name__}.encode"
    try:
        with remarks.collecting() as collected:
            at_once = objective.encode_batch(records, tokenizer)
    except (BadRecordError, VocabularyError):
        at_once = None
    examples = []
    for index, row in enumerate(rows):
        try:
            if at_once is None:
                with remarks.collecting() as alone:
                    made = listed(_encode(objective, records[index], tokenizer))
                said = [remark for found in alone.by_record.values() for remark in found]
            else:
                made, said = listed(at_once[index]), list(collected.by_record.get(index, ()))
            if said:
                source.count_remarks(row[ORIGIN], said, tally)
            tally.dropped += not made
            kept = {name.removeprefix(KEPT): value for name, value in row.items() if name.startswith(KEPT)}
            examples += [checked(example, features, method) | kept for example in made]
        except BadRecordError as error:
            source.reject(without_later_values(row[ORIGIN]), error, tally)
    encoded = ragged.block_of(examples, columns_of(features) | ragged.columns_of(_kept_in(block)))
    check_ids(encoded, features, tokenizer, method)
    return encoded


def _encode(objective: Objective, record: dict[str, Any], tokenizer: Tokenizer) -> ExampleList:
    try:
        return objective.encode(record, tokenizer)
    except VocabularyError as error:  # Such as a text that is over the limit.
        raise BadRecordError(error.cause, error.hint, error.options) from None
    except Error:
        raise
    except Exception as error:  # A user's method can fail in any way.
        raise BadRecordError(
            f"{type(objective).__name__}.encode raised {error!r}.", "Fix that method, or the record."
        ) from error


def checked(example: Any, features: Features, method: str, extra: Sequence[str] = ()) -> Example:
    """Refuses what would otherwise be silently dropped, rounded or misaligned."""
    if not isinstance(example, dict) or example.keys() - extra != features.keys():
        found = sorted(example.keys() - extra) if isinstance(example, dict) else f"a {type(example).__name__}"
        raise DataError(f"{method} returned {found}, and the features are {sorted(features)}.", "Make them agree.")
    example = example | {name: _converted(example[name], f, f.rank, name, method) for name, f in features.items()}
    for name, feature in features.items():
        if feature.follows and len(example[name]) != len(example[feature.follows]):
            raise DataError(f"{method} returned {name} of another length than {feature.follows}.", "Make them agree.")
    return example


def _converted(value: Any, feature: Feature, rank: int, name: str, method: str) -> Any:
    if feature.dtype == "string" and not rank and isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    if rank > (feature.dtype != "string") and isinstance(value, list | tuple | np.ndarray):
        return [_converted(item, feature, rank - 1, name, method) for item in value]
    array = np.asarray(value)
    kinds = {"float32": "fiub", "string": ""}.get(feature.dtype, "iub")
    if array.ndim != rank or (array.size and array.dtype.kind not in kinds):
        raise DataError(
            f"{method} returned {name} as {array.dtype} of rank {array.ndim}, and its feature is {feature.dtype} of "
            f"rank {feature.rank}.",
            "Make them agree.",
        )
    return array


def check_ids(block: Block, features: Features, tokenizer: Tokenizer, method: str) -> None:
    for name, feature in features.items():
        ids = block[name][0]
        if feature.holds_ids and len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
            raise DataError(
                f"{method} returned {name} with an id outside the vocabulary's {tokenizer.vocab_size:,}.",
                "Fix that method or, if these aren't ids, give the feature holds_ids=False.",
            )


def shape_block(
    objective: Objective, tokenizer: Tokenizer, block: Block, lengths: Lengths, rngs: Iterator[np.random.Generator]
) -> Block:
    """From what the cache holds to the Task's examples, before they are fitted to their lengths."""
    features, method = objective.features(tokenizer), f"{type(objective).__name__}.shape"
    columns = shaped_columns(objective, tokenizer, ragged.columns_of(block))
    examples = objective.shape_batch(ragged.rows_of(block), lengths, tokenizer, rngs)
    extra = [name for name in block if name not in features]
    shaped = ragged.block_of([checked(example, features, method, extra) for example in examples], columns)
    check_ids(shaped, features, tokenizer, method)
    return shaped


def shaped_columns(objective: Objective, tokenizer: Tokenizer, encoded: Mapping[str, Column]) -> dict[str, Column]:
    encoded_features = objective.encoded_features(tokenizer)
    return {name: column for name, column in encoded.items() if name not in encoded_features} | columns_of(
        objective.features(tokenizer)
    )


def generators(seed: Sequence[int], first_index: int) -> Iterator[np.random.Generator]:
    """One for each example, which depends on the seed and its index, and not on the batch that it is in."""
    words = [int(word) % 2**64 for word in seed]
    return (np.random.default_rng([*words, index]) for index in itertools.count(first_index))
