"""Add words to a tokenizer, each as one token, and save the result."""

import argparse
import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from seqio_vocabs.cli import documents, flags, summary, terminal
from seqio_vocabs.core.text import shared_length

if TYPE_CHECKING:
    from seqio_vocabs.tokenizer.tokenizer import Extension, Tokenizer

_MOST_EXAMPLES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vocab", metavar="VOCAB", help=flags.VOCAB_HELP)
    parser.add_argument(
        "--words",
        required=True,
        metavar="FILE",
        help="a file with one word on each line, or a SentencePiece model whose pieces are added",
    )
    summary.add_output_options(parser)
    parser.add_argument("--text", help="a text to show as tokens, before and after")
    flags.add_data_options(parser, required=False)
    flags.add_vocabulary_options(parser)


def run(args: argparse.Namespace) -> None:
    from seqio_vocabs.editing.extending import extend_quietly
    from seqio_vocabs.editing.words import read_words
    from seqio_vocabs.tokenizer.saving import check_folder

    check_folder(args.output, bool(args.overwrite))
    words = read_words(args.words)
    old = flags.load_vocabulary(args.vocab, args).as_tokenizer()
    new = extend_quietly(old, words)
    assert new.extension is not None
    # Measured first, so that bad data stops the command before it writes.
    change = _measure(old, new, new.extension, documents.read_batches(args)) if args.data else None
    new.save(args.output, bool(args.overwrite))

    sizes = [(name, getattr(old, name), getattr(new, name)) for name in ("vocab_size", "embedding_size")]
    terminal.print_table([("", "before", "after"), *sizes])
    print()
    _print_words(new.extension, is_measured=change is not None)
    print()
    summary.print_special_tokens(new)
    if args.text is not None:
        _print_text(old, new, os.fsencode(args.text))
    if change:
        _print_change(old, new, change)
    print(f"\nWrote {terminal.visible(args.output)}.")


@dataclasses.dataclass
class _Change:
    tokens_before: int = 0
    tokens_after: int = 0
    # The documents that hold no new word, and those of them that got other ids.
    without_words: int = 0
    changed: int = 0
    example: tuple[list[int], list[int]] | None = None


def _measure(old: "Tokenizer", new: "Tokenizer", extension: "Extension", batches: Iterable[list[str]]) -> _Change:
    word_ids = {id for ids in extension.added.values() for id in ids}
    change = _Change()
    for batch in batches:
        for before, after in zip(old.encode_many(batch, False), new.encode_many(batch, False), strict=True):
            change.tokens_before += len(before)
            change.tokens_after += len(after)
            if word_ids.isdisjoint(after):
                change.without_words += 1
                if before != after:
                    change.changed += 1
                    change.example = change.example or _around_difference(before, after)
    return change


def _around_difference(before: list[int], after: list[int]) -> tuple[list[int], list[int]]:
    at = shared_length(before, after)
    return before[max(at - 2, 0) : at + 6], after[max(at - 2, 0) : at + 6]


def _examples(items: Sequence[str]) -> str:
    return terminal.visible(" ".join(items[:_MOST_EXAMPLES]) + (" ..." if len(items) > _MOST_EXAMPLES else ""))


def _print_words(extension: "Extension", is_measured: bool) -> None:
    terminal.print_table(
        [
            ("words added", len(extension.added), ""),
            ("already there", len(extension.present), _examples(extension.present)),
            ("unreachable", len(extension.unreachable), ""),
            ("intermediate tokens", len(extension.steps), _examples(extension.steps)),
        ]
    )
    for word, reason in extension.unreachable.items():
        print(terminal.visible(f"{word[:100]} can't be one token: {reason}."))
    if extension.yielding:
        print(
            f"{len(extension.yielding):,} of the words aren't matched where other tokens take their characters first: "
            + _examples(extension.yielding)
        )
    if extension.steps and not is_measured:
        print("Text that contains one of the intermediate tokens can get other ids. Pass --data to measure how much.")


def _saving(before: int, after: int) -> str:
    return f"{before:,} tokens before, {after:,} after, a saving of {1 - after / before if before else 0:.1%}"


def _print_text(old: "Tokenizer", new: "Tokenizer", text: bytes) -> None:
    before, after = old.encode(text), new.encode(text)
    print(f"\nThe text: {_saving(len(before), len(after))}.")
    _print_both(old, new, before, after)


def _print_change(old: "Tokenizer", new: "Tokenizer", change: _Change) -> None:
    print(f"\nThe data: {_saving(change.tokens_before, change.tokens_after)}.")
    share = f" ({change.changed / change.without_words:.1%}). The first" if change.changed else ""
    print(f"Of {change.without_words:,} documents without a new word, {change.changed:,} got other ids{share}", end="")
    print(":" if change.example else ".")
    if change.example:
        _print_both(old, new, *change.example)


def _print_both(old: "Tokenizer", new: "Tokenizer", before: list[int], after: list[int]) -> None:
    for title, tokenizer, ids in ("before", old, before), ("after", new, after):
        print(title)
        summary.print_tokens(tokenizer, ids)
