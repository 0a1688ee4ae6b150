"""Compare the graph engine with the tokenizer's own library on your text. Exits with 1 if they differ."""

import argparse
import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from seqio_vocabs.cli import flags, terminal
from seqio_vocabs.cli.documents import read_batches
from seqio_vocabs.core.text import shared_length

if TYPE_CHECKING:
    from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary
    from seqio_vocabs.tokenizer.engines.base import Engine

_CONTEXT = 5
_CONTEXT_CHARACTERS = 24
_SHOWN_UNKNOWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vocab", metavar="VOCAB", help=flags.VOCAB_HELP)
    flags.add_switch(parser, "parse_special_tokens", "text that spells a special token gets that token (the default)")
    flags.add_data_options(parser, required=True)
    flags.add_vocabulary_options(parser)


def run(args: argparse.Namespace) -> int:
    vocabulary = flags.load_vocabulary(args.vocab, args, engine="graph")
    comparison = _Comparison(vocabulary, args.parse_special_tokens is not False)
    for texts in read_batches(args):
        comparison.add(texts)
    comparison.report()
    return int("mismatch" in comparison.first)


class _Comparison:
    def __init__(self, vocabulary: "TokenizerVocabulary", parse_special_tokens: bool) -> None:
        self._vocabulary, self._parse = vocabulary, parse_special_tokens
        # Not the vocabulary's `encode`, which turns to the graph where the library fails.
        tables = vocabulary.as_tokenizer()._tables
        self._reference: Engine = tables.library
        self._reference_name: str = tables.spec.library
        if tables.library.refusal:
            from seqio_vocabs.graph.reference import KernelEngine

            self._reference, self._reference_name = KernelEngine(tables.spec), "TensorFlow Text"
        self._counts: collections.Counter[str] = collections.Counter()
        self._unknown_characters: collections.Counter[str] = collections.Counter()
        # For each kind of finding, the table rows that show its first occurrence.
        self.first: dict[str, list[tuple[str, str]]] = {}

    def add(self, texts: list[str]) -> None:
        import numpy as np
        import tensorflow as tf

        vocabulary = self._vocabulary
        ids = vocabulary.encode_tf(tf.constant(np.array(texts, object)), self._parse)
        decoded = vocabulary.decode_tf(ids, truncate_at_eos=False).numpy()
        library = vocabulary.as_tokenizer()._tables.library
        flat, lengths = self._reference.encode(texts, self._parse)
        rows = zip(texts, ids.to_list(), np.split(flat, np.cumsum(lengths)), decoded, strict=False)
        for text, ours, row, our_text in rows:
            theirs = row.tolist()
            self._counts.update(documents=1, tokens=len(theirs))
            their_text = vocabulary.decode(theirs, truncate_at_eos=False)
            if ours != theirs:
                self._found("mismatch", ("graph", "library"), ours, theirs)
            elif our_text.decode() != their_text:
                self._found("mismatch", ("graph decodes", "library decodes"), our_text.decode(), their_text)
            # `decode` leaves out pad, BOS and EOS, which isn't a loss of the tokenizer's.
            if their_text != text and (whole := library.decode(theirs)) != text:
                self._found("lossy", ("text", "decoded"), text, whole)
            if vocabulary.unk_id in theirs:
                self._counts["unknown"] += theirs.count(vocabulary.unk_id)
                self._unknown_characters.update(set(text) - set(their_text))

    def _found(self, kind: str, labels: tuple[str, str], one: Sequence[Any], other: Sequence[Any]) -> None:
        self._counts[kind] += 1
        if kind not in self.first:
            at = shared_length(one, other)
            unit = "character" if isinstance(one, str) else "token"
            self.first[kind] = [("  first", f"document {self._counts['documents']:,}, {unit} {at + 1:,}")]
            for label, values in zip(labels, (one, other), strict=True):
                self.first[kind].append((f"  {label}", self._around(values, at)))

    def _around(self, values: Sequence[Any], at: int) -> str:
        if isinstance(values, str):
            return f'"{values[max(at - _CONTEXT_CHARACTERS, 0) : at + _CONTEXT_CHARACTERS]}"'
        return " ".join(
            f"{self._vocabulary.id_to_token(id)}:{id}" for id in values[max(at - _CONTEXT, 0) : at + _CONTEXT]
        )

    def report(self) -> None:
        counts, vocabulary = self._counts, self._vocabulary
        characters = [c for c, _ in self._unknown_characters.most_common() if vocabulary.unk_id in vocabulary.encode(c)]
        terminal.print_table(
            [
                ("Documents", counts["documents"]),
                ("Tokens", counts["tokens"]),
                (f"Differ from {self._reference_name}", f"{counts['mismatch']:,} documents"),
                *self.first.get("mismatch", ()),
                ("Unknown tokens", f"{counts['unknown']:,} ({counts['unknown'] / max(counts['tokens'], 1):.2%})"),
                *([("  mostly for", " ".join(characters[:_SHOWN_UNKNOWN]))] if characters else ()),
                ("Don't round-trip", f"{counts['lossy']:,} documents"),
                *self.first.get("lossy", ()),
            ]
        )
