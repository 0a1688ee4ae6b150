"""What the job needs of a Task, whether `add_task` made it or someone wrote it by hand."""

import abc
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.core import ragged
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.ragged import Block
from seqio_vocabs.objectives import encoding, named
from seqio_vocabs.recipes.finding import Contents, contents_of, doubts_about_release
from seqio_vocabs.recipes.shaping import Shaping
from seqio_vocabs.sources.selection import KEPT, ORIGIN, later_json
from seqio_vocabs.sources.source import Source, Tally
from seqio_vocabs.store import examples, tokenizer
from seqio_vocabs.store.manifest import Manifest
from seqio_vocabs.stream.encoding import id_zero_error
from seqio_vocabs.stream.reading import TaskRecipe
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


class Tokenized(NamedTuple):
    records: list[bytes]
    # As in SeqIO's info and stats files, and as in the manifest.
    features: dict[str, Any]
    stats: dict[str, int]
    totals: dict[str, int]


class Cacheable(abc.ABC):
    name: str
    cache_name: str
    source: Source

    @abc.abstractmethod
    def contents(self) -> Contents: ...

    @abc.abstractmethod
    def work(
        self, split: str, parts: Sequence[Any], index: int, count: int, tally: Tally
    ) -> Iterator[Callable[[], Tokenized]]:
        """Reads one shard. The functions give its batches, and may run side by side."""

    def key(self) -> Any:
        """What, beside its contents and its source, decides whether a finished shard can be kept."""
        return None

    def doubts(self, manifest: Manifest) -> list[str]:
        """Why a cache that fits may still be out of date."""
        return []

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
    uncounted = np.flatnonzero((ids == getattr(vocabulary, "eos_id", None)) | (ids == getattr(vocabulary, "pad_id", 0)))
    lengths = np.diff(splits - np.searchsorted(uncounted, splits))
    stats = {f"{name}_tokens": int(lengths.sum()), f"{name}_max_tokens": int(lengths.max(initial=0))}
    if vocabulary is None:
        return stats, {}
    # GPT-2 calls its EOS unknown too.
    has_unk = vocabulary.unk_id not in (None, vocabulary.eos_id, getattr(vocabulary, "bos_id", None))
    return stats, {"tokens": len(ids), "unknown_tokens": int(np.count_nonzero(ids == vocabulary.unk_id)) * has_unk}


class FromRecipe(Cacheable):
    def __init__(self, recipe: TaskRecipe) -> None:
        self.recipe, self.name, self.cache_name, self.source = recipe, recipe.name, recipe.cache_name, recipe.source

    def __reduce__(self) -> tuple[Any, ...]:
        return FromRecipe, (self.recipe,)

    def contents(self) -> Contents:
        return contents_of(self.recipe)

    def key(self) -> Any:
        return dict(self.source.columns), self.recipe.allow_id_zero, repr(self._features)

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
        return self.recipe.vocabulary.fastest_tokenizer().parsing(self.recipe.parse_special_tokens)

    @lazy
    def _features(self) -> Mapping[str, Any]:
        return self.recipe.objective.encoded_features(self.recipe.tokenizer)

    def work(
        self, split: str, parts: Sequence[Any], index: int, count: int, tally: Tally
    ) -> Iterator[Callable[[], Tokenized]]:
        for block in self.source.read_shard(split, parts, index, count, tally):
            yield lambda block=block: self._tokenize(block, tally)  # type: ignore[misc]

    def _tokenize(self, columns: Block, tally: Tally) -> Tokenized:
        recipe = self.recipe
        block = encoding.encode_block(recipe.objective, self._tokenizer, columns, self.source, tally)
        stats = {"examples": ragged.count(block)}
        totals = {"documents": ragged.count(block), "text_bytes": self._count_text_bytes(columns, block)}
        for name, feature in self._features.items():
            ids = block[name][0]
            if feature.holds_ids and not recipe.allow_id_zero and not ids.all():
                raise id_zero_error(recipe.name, recipe.vocabulary)
            if feature.rank and ids.dtype.kind == "i":
                vocabulary = self._tokenizer if feature.holds_ids else None
                own, more = count_tokens(name, ids, ragged.record_splits(block[name]), vocabulary)
                stats |= own
                add_counts(totals, more)
        return Tokenized(examples.serialize(block), examples.describe_features(block), stats, totals)

    def _count_text_bytes(self, columns: Block, block: Block) -> int:
        # Templates add text of their own to a record's.
        if filled := [block[name][0] for name in self._features if name.endswith("_pretokenized")]:
            return sum(sum(map(len, texts)) for texts in filled)
        kinds = self.source.selection.fields
        in_columns = sum(
            sum(map(_text_in_json if kinds[name] in ("any", "optional") else len, flat[0]))
            for name, flat in columns.items()
            if name != ORIGIN and not name.startswith(KEPT)
        )
        # Alpaca's records have all their text in later fields.
        return in_columns or sum(
            len(later_json(origin)) for origin in (columns[ORIGIN][0] if ORIGIN in columns else ())
        )


def _text_in_json(data: bytes) -> int:
    """The bytes of a conversation's contents. Of anything else, those of its JSON."""
    if b'"content"' not in data:
        return len(data)
    value = json.loads(data)
    messages = [message for message in value if isinstance(message, dict)] if isinstance(value, list) else []
    return sum(len(str(message.get("content") or "").encode(errors="replace")) for message in messages) or len(data)
