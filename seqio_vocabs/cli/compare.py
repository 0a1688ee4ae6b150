"""Compare vocabularies on your data: bytes per token, unknown tokens and text that is lost."""

import argparse
import dataclasses
import random
from typing import TYPE_CHECKING, Any

from seqio_vocabs.cli import documents, flags, summary, terminal
from seqio_vocabs.core.errors import DataError

if TYPE_CHECKING:
    from seqio_vocabs.tokenizer.tokenizer import Tokenizer

_PASSAGES = 6
_PASSAGE_CHARACTERS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vocabs", metavar="VOCAB", nargs="+", help=flags.VOCAB_HELP)
    parser.add_argument("--html", metavar="FILE", help="also write a page with a chart and passages side by side")
    flags.add_switch(parser, "overwrite", "replace the --html page if it exists")
    flags.add_switch(parser, "json", "print the result as JSON")
    flags.add_data_options(parser, required=True)
    flags.add_vocabulary_options(parser)


@dataclasses.dataclass
class _Tally:
    name: str
    vocabulary: "Tokenizer"
    tokens: int = 0
    unknown_tokens: int = 0
    lossy_documents: int = 0

    def add(self, texts: list[str]) -> None:
        vocabulary = self.vocabulary
        for text, ids in zip(texts, vocabulary.encode_many(texts, parse_special_tokens=False), strict=True):
            self.tokens += len(ids)
            self.unknown_tokens += 0 if vocabulary.unk_id is None else ids.count(vocabulary.unk_id)
            self.lossy_documents += vocabulary.decode(ids, truncate_at_eos=False) != text

    def result(self, size: int, count: int) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": summary.kind_of(self.vocabulary),
            "vocab_size": self.vocabulary.vocab_size,
            "tokens": self.tokens,
            "bytes_per_token": size / self.tokens if self.tokens else None,
            "unknown_tokens": self.unknown_tokens,
            "unknown_share": self.unknown_tokens / (self.tokens or 1),
            "lossy_documents": self.lossy_documents,
            "round_trip_loss": self.lossy_documents / count,
        }


def run(args: argparse.Namespace) -> None:
    if args.html:
        _check_page(args.html, bool(args.overwrite))
    tallies = [_Tally(name, _load(name, args)) for name in args.vocabs]
    size = count = 0
    # The documents with the lowest random numbers are an even sample, and the same in every run.
    passages: list[tuple[float, str]] = []
    choices = random.Random(0)
    for batch in documents.read_batches(args):
        size, count = size + sum(len(text.encode()) for text in batch), count + len(batch)
        drawn = [(choices.random(), text[:_PASSAGE_CHARACTERS]) for text in batch if text.strip()]
        passages = sorted(passages + drawn)[:_PASSAGES]
        for tally in tallies:
            tally.add(batch)
    results = [tally.result(size, count) for tally in tallies]
    report = {"documents": count, "bytes": size, "vocabularies": results}
    if args.json:
        terminal.print_json(report)
    else:
        print(f"{count:,} documents, {size:,} bytes\n")
        terminal.print_table(_table(results))
    if args.html:
        from seqio_vocabs.cli.compare_page import render_page
        from seqio_vocabs.core import storage

        vocabularies = [tally.vocabulary for tally in tallies]
        page = render_page(report, _table(results), vocabularies, [text for _, text in passages])
        storage.write_bytes(storage.absolute(args.html), page.encode())
        terminal.tell(f"Wrote {args.html}.")


def _check_page(path: str, overwrite: bool) -> None:
    from seqio_vocabs.core import storage

    if storage.is_folder(storage.absolute(path)):
        raise DataError(f"{path} is a folder.", "Give --html the name of a file.")
    if storage.exists(storage.absolute(path)) and not overwrite:
        raise DataError(f"{path} exists.", "Name another file, or pass --overwrite.")


def _load(name: str, args: argparse.Namespace) -> "Tokenizer":
    """Loads one vocabulary. Options for rank files go only to rank files, so those can be compared with any other."""
    from seqio_vocabs.tokenizer.formats.files import open_files
    from seqio_vocabs.tokenizer.formats.reading import detect
    from seqio_vocabs.tokenizer.formats.tiktoken import ENCODINGS

    if name.rpartition(":")[2] not in ENCODINGS and detect(open_files(name)) == "tiktoken":
        return flags.load_vocabulary(name, args).as_tokenizer()
    return flags.load_vocabulary(name, args, encoding=None, pattern=None, special_tokens=None).as_tokenizer()


def _table(results: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    rows = [
        (
            result["name"],
            f"{result['vocab_size']:,}",
            f"{result['tokens']:,}",
            f"{result['bytes_per_token']:.2f}" if result["tokens"] else "-",
            f"{result['unknown_tokens']:,} ({result['unknown_share']:.2%})",
            f"{result['lossy_documents']:,} documents ({result['round_trip_loss']:.1%})",
        )
        for result in results
    ]
    return [("vocabulary", "ids", "tokens", "bytes per token", "unknown tokens", "round-trip loss"), *rows]
