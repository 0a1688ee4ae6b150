"""Move a checkpoint to an extended or renumbered vocabulary, and write a new one."""

import argparse
import shlex
from typing import TYPE_CHECKING

from seqio_vocabs.cli import flags, terminal
from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.spec import SentencePiece

if TYPE_CHECKING:
    from seqio_vocabs.tokenizer.tokenizer import Tokenizer

_T5_SENTINELS = 100


def _name_and_axis(text: str) -> tuple[str, int]:
    name, _, axis = text.rpartition(":")
    if not name or not axis.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} isn't of the form NAME:AXIS")
    return name, int(axis)


def _vocabulary_flags(text: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="--old_options", allow_abbrev=False, add_help=False)
    flags.add_vocabulary_options(parser)
    return parser.parse_args(shlex.split(text))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a T5X checkpoint_STEP folder, or a folder with .safetensors files"
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder to write to")
    parser.add_argument(
        "--old",
        metavar="VOCAB",
        help="the vocabulary that the model was trained with, or a .gin file that sets it (default: a safetensors "
        "folder's own tokenizer, or the config.gin beside a T5X checkpoint)",
    )
    parser.add_argument(
        "--old_options",
        type=_vocabulary_flags,
        default="",
        metavar="FLAGS",
        help="the old vocabulary's options, as in --old_options=--extra_ids=100",
    )
    parser.add_argument(
        "--new",
        metavar="VOCAB",
        help="the vocabulary to move to, or a .gin file that sets it (default: the old one, with the options below)",
    )
    parser.add_argument(
        "--gin_file",
        action="append",
        default=[],
        metavar="FILE",
        help="a Gin file that sets the new vocabulary; may be repeated",
    )
    parser.add_argument(
        "--gin_bindings",
        action="append",
        default=[],
        metavar="BINDING",
        help="a binding for those Gin files; or write --gin.NAME=VALUE",
    )
    flags.add_list(parser, "gin_search_paths", "folders in which to look for Gin files")
    parser.add_argument(
        "--carry",
        type=_name_and_axis,
        action="append",
        default=[],
        metavar="NAME:AXIS",
        help="also convert this array, whose axis AXIS runs over the ids",
    )
    parser.add_argument(
        "--leave",
        action="append",
        default=[],
        metavar="NAME",
        help="copy this array unchanged, though it has the vocabulary's size",
    )
    parser.add_argument(
        "--drop_tokens",
        action="store_true",
        help="allow the new vocabulary to lack old tokens, whose rows are then lost",
    )
    flags.add_vocabulary_options(parser)


def _check_sentinels(old: "Tokenizer", args: argparse.Namespace) -> None:
    """Refuses to guess about sentinels: T5's .model file has none, so their trained rows look like padding."""
    spare = old.embedding_size - old.vocab_size
    may_hide_some = (
        isinstance(old._spec.model, SentencePiece) and not old._id_map.sentinel_ids and spare >= _T5_SENTINELS
    )
    if may_hide_some and args.old_options.extra_ids is None:
        raise VocabularyError(
            f"The old vocabulary leaves {spare:,} rows unused in the embedding, where a model such as T5 has its "
            "sentinels.",
            "Say how many sentinels the model was trained with: --old_options=--extra_ids=100, or "
            "--old_options=--extra_ids=0.",
        )


def _count_tokens(old: "Tokenizer", new: "Tokenizer", may_drop: bool) -> str:
    from seqio_vocabs.editing.embeddings import same_tokens

    same = same_tokens(old, new)
    kept = set(same.values())
    dropped = [token for id, token in enumerate(old._spec.tokens) if token is not None and id not in kept]
    if dropped and not may_drop:
        sentinels = len(old._id_map.sentinel_ids)
        fix = (
            f"Pass --extra_ids={sentinels}"
            if sentinels > len(new._id_map.sentinel_ids)
            else "Add them with --extra_tokens"
        )
        raise VocabularyError(
            f"The new vocabulary lacks {len(dropped):,} of the old tokens, such as {dropped[-1]!r}.",
            f"{fix}, or pass --drop_tokens to lose their rows.",
        )
    added = sum(token is not None and id not in same for id, token in enumerate(new._spec.tokens))
    return f"Tokens: {len(kept):,} kept, {added:,} new, {len(dropped):,} dropped."


def run(args: argparse.Namespace) -> None:
    from seqio_vocabs.cli.carry_vocabularies import new_vocabulary, old_vocabulary
    from seqio_vocabs.editing.checkpoints.carrying import carry_checkpoint, kind_of
    from seqio_vocabs.editing.checkpoints.t5x import T5XCheckpoint

    is_t5x = kind_of(args.checkpoint) is T5XCheckpoint
    chosen = old_vocabulary(args, is_t5x)
    old, new = chosen.tokenizer, new_vocabulary(args, chosen).tokenizer
    if new == old and new.embedding_size == old.embedding_size:
        raise VocabularyError(
            "The new vocabulary is the old one, so there is nothing to convert.",
            "Pass --new, or options such as --t5_start_tokens.",
        )
    if not chosen.maker:  # A vocabulary from Gin files has all its options, so there is nothing to guess.
        _check_sentinels(old, args)
    counts = _count_tokens(old, new, args.drop_tokens)
    carried = carry_checkpoint(args.checkpoint, args.output, old, new, dict(args.carry), args.leave)

    rows = [(name, str(list(before)), str(list(after))) for name, (before, after) in carried.arrays.items()]
    terminal.print_table([("changed array", "before", "after"), *rows])
    print(f"\nUnchanged arrays: {carried.unchanged:,}.", counts, *map(terminal.visible, carried.notes), sep="\n")
    if is_t5x and not chosen.maker and old.embedding_size > old.vocab_size:
        print(
            f"The rows from {old.vocab_size:,} on were treated as padding. Check that --old and --old_options match "
            "the run's Gin files."
        )
    print(f"Wrote {terminal.visible(carried.folder)}, for {new.vocab_size:,} ids in {new.embedding_size:,} rows.")
