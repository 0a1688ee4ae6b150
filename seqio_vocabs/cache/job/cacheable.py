"""What the job needs of a Task, whether `add_task` made it or someone wrote it by hand."""

import abc
import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.cache.recipes.finding import Contents, contents_of
from seqio_vocabs.cache.recipes.making import id_zero_error
from seqio_vocabs.cache.recipes.recipe import Recipe, describe_code
from seqio_vocabs.cache.recipes.shaping import Shaping
from seqio_vocabs.cache.store import examples, tokenizer
from seqio_vocabs.cache.store.manifest import Manifest
from seqio_vocabs.core import ragged
from seqio_vocabs.core.identity.comparing import Settings, as_json
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.ragged import Block
from seqio_vocabs.migrations.caches import doubts_about_release
from seqio_vocabs.objectives import encoding, named
from seqio_vocabs.sources.files import Files
from seqio_vocabs.sources.selection import KEPT, ORIGIN, STORED, later_json
from seqio_vocabs.sources.source import Source, Tally
from seqio_vocabs.sources.state import Watch
from seqio_vocabs.tokenizer.engines.base import Engine
from seqio_vocabs.tokenizer.tables import Tables
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# The name under which each row's number passes through an objective, as a kept field does.
_ROW = "\0row"


class Tokenized(NamedTuple):
    records: list[bytes]
    # As in SeqIO's info and stats files, and as in the manifest.
    features: dict[str, Any]
    stats: dict[str, int]
    totals: dict[str, int]
    # The records' values, where they are at hand.
    block: Block | None = None
    # By column, what is stored of each record beside the shard.
    stored: dict[str, list[Any]] | None = None


class Cacheable(abc.ABC):
    name: str
    cache_name: str
    source: Source
    # Whether the records of each shard are written in a random order.
    shuffles = False
    # The user's fields that are stored as columns.
    stored_fields: Sequence[str] = ()
    # Whether `tokenize` gives the columns. Otherwise they are taken from the cached examples.
    notes_records = False

    def storing(self, fields: Sequence[str]) -> "Cacheable":
        """The same Task, with these fields as columns."""
        self.stored_fields = fields
        return self

    def read_as(self, manifest: Manifest) -> None:
        """Makes a source on the hub stay at the commit that an existing cache was made of."""
        if isinstance(self.source, Files):
            self.source.cached_files = [file["path"] for split in manifest.splits.values() for file in split.files]

    @abc.abstractmethod
    def contents(self) -> Contents: ...

    @abc.abstractmethod
    def read_chunks(self, split: str, parts: Sequence[Any], index: int, count: int, tally: Tally) -> Iterator[Any]:
        """Reads one shard, in chunks for `tokenize`."""

    @abc.abstractmethod
    def tokenize(self, chunk: Any, tally: Tally) -> Iterator[Tokenized]:
        """Chunks may be tokenized side by side, and in other processes."""

    @abc.abstractmethod
    def code(self) -> Settings:
        """Describes the user's code as it is now, with any state that running has given it."""

    def runs_users_code(self) -> bool:
        contents = self.contents()
        names = *contents.settings, *contents.source_code
        return any(name.startswith("preprocess") or name.endswith(".code") for name in names)

    def watch(self) -> Watch:
        return Watch(self.code if self.runs_users_code() else dict)

    def key(self) -> Any:
        """What, beside its contents and its source, decides whether a finished shard can be kept."""
        return None

    def doubts(self, manifest: Manifest) -> list[str]:
        """Why a cache that fits may still be out of date."""
        return []

    def with_present_steps(self, manifest: Manifest) -> Manifest:
        """The manifest of a cache that fits, with what readers are to do after the cache as the Task does it now."""
        return manifest

    def for_readers(self, folder: str) -> dict[str, Any]:
        """Writes what `open_dataset` needs beside the tokens, and returns the manifest's keys for it."""
        return {}


def add_counts(counts: dict[str, int], more: Mapping[str, int]) -> None:
    for name, count in more.items():
        old = counts.get(name, 0)
        counts[name] = max(old, count) if name.endswith("_max_tokens") else old + count


def count_tokens(
    name: str, ids: np.ndarray, splits: np.ndarray, vocabulary: Any
) -> tuple[dict[str, int], dict[str, int]]:
    """SeqIO's stats, which leave out EOS and padding, and our totals. `vocabulary` may be None for a mask."""
    lengths = np.diff(splits)
    # Comparing an array with None would make a Python object of each id.
    for id in {getattr(vocabulary, "eos_id", None), getattr(vocabulary, "pad_id", 0)} - {None}:
        lengths -= np.diff(np.flatnonzero(ids == id).searchsorted(splits))
    stats = {f"{name}_tokens": int(lengths.sum()), f"{name}_max_tokens": int(lengths.max(initial=0))}
    if vocabulary is None:
        return stats, {}
    # GPT-2 calls its EOS unknown too.
    has_unk = vocabulary.unk_id not in (None, vocabulary.eos_id)
    with contextlib.suppress(NotImplementedError):  # Most of SeqIO's vocabularies have no BOS.
        has_unk = has_unk and vocabulary.unk_id != getattr(vocabulary, "bos_id", None)
    return stats, {
        "tokens": len(ids),
        "unknown_tokens": int(np.count_nonzero(ids == vocabulary.unk_id)) if has_unk else 0,
    }


class FromRecipe(Cacheable):
    """A Task of `add_task`. If its source is files, it pickles without SeqIO, so that workers need no TensorFlow."""

    def __init__(self, recipe: Recipe, engine: str = "auto") -> None:
        """`engine` is the one that the user has asked for."""
        self.recipe, self.name, self.cache_name, self.source = recipe, recipe.name, recipe.cache_name, recipe.source
        self._engine, self.notes_records = engine, isinstance(recipe.source, Files)
        self.encodes_plain_text = encoding.encodes_plain_text(recipe.objective)
        self.storing(recipe.source.selection.stored_fields or ())

    def storing(self, fields: Sequence[str]) -> Cacheable:
        if isinstance(self.source, Files):
            self.source = self.source.for_cache_job(fields)
        return super().storing(fields)

    def __reduce__(self) -> tuple[Any, ...]:
        recipe = dataclasses.replace(self.recipe, source=self.source, vocabulary=self.recipe.vocabulary.as_tokenizer())
        return FromRecipe, (recipe, self._engine)

    def code(self) -> Settings:
        steps, source_code = describe_code(self.source)
        return as_json(steps.settings | source_code.settings | self.recipe.objective.cache_key(self.recipe.tokenizer))

    def contents(self) -> Contents:
        return contents_of(self.recipe)

    def key(self) -> Any:
        return dict(self.source.columns), self.recipe.allow_id_zero, repr(self._features), list(self.stored_fields)

    def doubts(self, manifest: Manifest) -> list[str]:
        return doubts_about_release(self.recipe.objective, self.recipe.tokenizer, manifest, self.source)

    def for_readers(self, folder: str) -> dict[str, Any]:
        recipe = self.recipe
        shaping = Shaping.of(recipe.objective, recipe.tokenizer)
        is_ul2 = recipe.name in named.ul2_objectives(recipe.cache_name)
        summary = tokenizer.summarize(recipe.tokenizer, [shaping.options.get("prefix", "")])
        return {
            "tokenizer": summary | {"sha256": tokenizer.write(recipe.tokenizer, folder)},
            "objective": shaping.as_json() | ({"mixture": named.UL2} if is_ul2 else {}),
        }

    @lazy
    def _tokenizer(self) -> Tokenizer:
        tokenizer = self.recipe.tokenizer
        tokenizer.fallback = _graph_engine
        if self._engine == "graph":
            return tokenizer._running_on(_graph_engine(tokenizer._tables))
        library = tokenizer._tables.library
        return tokenizer._running_on(library) if self._engine == "python" and not library.refusal else tokenizer

    @lazy
    def _features(self) -> Mapping[str, Any]:
        return self.recipe.objective.encoded_features(self.recipe.tokenizer)

    def read_chunks(self, split: str, parts: Sequence[Any], index: int, count: int, tally: Tally) -> Iterator[Any]:
        return self.source.read_chunks(split, parts, index, count, tally)

    def tokenize(self, chunk: Any, tally: Tally) -> Iterator[Tokenized]:
        return (self._tokenize(block, tally) for block in self.source.blocks_of(chunk, tally))

    def _tokenize(self, columns: Block, tally: Tally) -> Tokenized:
        recipe, (columns, stored) = self.recipe, _without_stored(columns)
        block, rows = self._encoded(columns, tally)
        stats = {"examples": ragged.count(block)}
        totals = {"documents": ragged.count(block), "text_bytes": self._count_text_bytes(columns, block)}
        for name, feature in self._features.items():
            ids = block[name][0]
            if feature.holds_ids and recipe.id_zero == "padding" and not ids.all():
                raise id_zero_error(recipe.name, self._tokenizer)
            if feature.rank and ids.dtype.kind == "i":
                vocabulary = self._tokenizer if feature.holds_ids else None
                feature_stats, more = count_tokens(name, ids, ragged.record_splits(block[name]), vocabulary)
                stats |= feature_stats
                add_counts(totals, more)
        return Tokenized(
            examples.serialize(block), examples.describe_features(block), stats, totals, block, _taken(stored, rows)
        )

    def _encoded(self, columns: Block, tally: Tally) -> tuple[Block, np.ndarray]:
        """The documents, and for each the row that it was made of."""
        numbered = columns | {KEPT + _ROW: [np.arange(ragged.count(columns))]}
        block = encoding.encode_block(self.recipe.objective, self._tokenizer, numbered, self.source, tally)
        return block, block.pop(_ROW)[0]

    def stored_values(self, block: Block, tokenized: str, tally: Tally) -> dict[str, list[Any]]:
        """The columns of a block's documents. `tokenized` is "all", "blank" or "none". Other rows give one each."""
        columns, stored = _without_stored(block)
        rows = tried = np.arange(ragged.count(columns))
        if tokenized == "blank":
            texts = (
                flat[0] for name, flat in columns.items() if name in self.source.selection.fields and len(flat) == 1
            )
            tried = np.flatnonzero([not text.decode().strip() for text in next(texts, ())])
        if tokenized != "none" and len(tried):
            made = tried[self._encoded(ragged.take_rows(columns, tried), tally)[1]]
            rows = np.sort(np.concatenate([np.setdiff1d(rows, tried), made]))
        return _taken(stored, rows)

    def _count_text_bytes(self, columns: Block, block: Block) -> int:
        # Templates add text of their own to a record's.
        if filled := [block[name][0] for name in self._features if name.endswith("_pretokenized")]:
            return sum(sum(map(len, texts)) for texts in filled)
        kinds = self.source.selection.fields
        if self.source.selection.id_field:
            return 0
        in_columns = sum(
            sum(map(_text_in_json if kinds[name] in ("any", "optional") else len, flat[0]))
            for name, flat in columns.items()
            if name != ORIGIN and not name.startswith(KEPT)
        )
        # Alpaca's records have all their text in later fields.
        return in_columns or sum(
            len(later_json(origin)) for origin in (columns[ORIGIN][0] if ORIGIN in columns else ())
        )


def _without_stored(block: Block) -> tuple[Block, dict[str, np.ndarray]]:
    stored = {name.removeprefix(STORED): flat[0] for name, flat in block.items() if name.startswith(STORED)}
    return {name: flat for name, flat in block.items() if not name.startswith(STORED)}, stored


def _taken(stored: Mapping[str, np.ndarray], rows: np.ndarray) -> dict[str, list[Any]]:
    return {name: values[rows].tolist() for name, values in stored.items()}


def _graph_engine(tables: Tables) -> Engine:
    """This loads TensorFlow, so it is made only if it was asked for, or if a library gives up on a text."""
    from seqio_vocabs.graph.engine import GraphEngine

    return tables.shared(GraphEngine)


def _text_in_json(data: bytes) -> int:
    """The bytes of a conversation's contents. Of anything else, those of its JSON."""
    if b'"content"' not in data:
        return len(data)
    value = json.loads(data)
    messages = [message for message in value if isinstance(message, dict)] if isinstance(value, list) else []
    return sum(len(str(message.get("content") or "").encode(errors="replace")) for message in messages) or len(data)
