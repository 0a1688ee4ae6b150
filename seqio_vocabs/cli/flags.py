"""The flags that several commands share, and what they load."""

import argparse
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary
    from seqio_vocabs.tokenizer.tokenizer import Tokenizer

VOCAB_HELP = "a hub name, a folder, a tokenizer file, or FILE:ENCODING for a rank file"
# The names of the flags that are on or off.
SWITCHES: set[str] = set()

_VOCABULARY_OPTIONS = (
    "extra_ids reverse_extra_ids extra_tokens sentinels_last t5_start_tokens bos_token eos_token pad_token "
    "embedding_size engine max_document_bytes encoding pattern special_tokens"
)


def add_switch(parser: Any, name: str, help: str) -> None:
    """`--name` and `--noname`. Without either, the value is None."""
    SWITCHES.add(name)
    parser.add_argument(f"--{name}", action="store_true", default=None, help=help)
    parser.add_argument(f"--no{name}", dest=name, action="store_false", help=argparse.SUPPRESS)


def add_list(parser: Any, name: str, help: str) -> None:
    parser.add_argument(f"--{name}", type=lambda text: text.split(","), action="extend", metavar="A,B", help=help)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} isn't a whole number above 0")
    return int(text)


def lengths(text: str) -> dict[str, int]:
    pairs = [pair.partition("=") for pair in text.split(",")]
    if not all(name.strip() in ("inputs", "targets", "loss_mask") for name, _, _ in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} isn't of the form inputs=512,targets=114")
    return {name.strip(): positive(length.strip()) for name, _, length in pairs}


def _token_and_id(text: str) -> tuple[str, int]:
    token, _, id = text.rpartition("=")
    if not token or not id.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} isn't TOKEN=ID")
    return token, int(id)


def add_vocabulary_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the vocabulary's options")
    group.add_argument("--extra_ids", type=int, metavar="N", help="the number of sentinels")
    add_switch(group, "reverse_extra_ids", "<extra_id_0> has the highest of their ids (the default)")
    add_list(group, "extra_tokens", "more special tokens")
    add_switch(group, "sentinels_last", "sentinels come after the extra tokens (the default)")
    add_switch(group, "t5_start_tokens", "move pad to 0 and EOS to 1, as SeqIO and T5X need")
    for role in "bos", "eos", "pad":
        group.add_argument(f"--{role}_token", metavar="TOKEN", help=f"the token with the role {role.upper()}")
    group.add_argument("--embedding_size", type=positive, metavar="N", help="the rows of the embedding")
    group.add_argument("--engine", choices=("auto", "graph", "python"), help="what runs the tokenizer (default: auto)")
    group.add_argument("--max_document_bytes", type=positive, metavar="N", help="refuse longer texts (default: 32 MiB)")
    group.add_argument(
        "--encoding", help="the encoding of a tiktoken rank file: gpt2, cl100k_base, o200k_base, llama3, ..."
    )
    group.add_argument("--pattern", help="the regular expression that splits text for a rank file")
    group.add_argument(
        "--special_tokens",
        type=_token_and_id,
        action="append",
        metavar="TOKEN=ID",
        help="a special token of a rank file; repeat the flag for several",
    )


def given(args: argparse.Namespace, names: str) -> dict[str, Any]:
    """Those of the named flags that the user gave. The others are left to Gin's bindings, and then to the defaults."""
    return {name: getattr(args, name) for name in names.split() if getattr(args, name) is not None}


def vocabulary_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options that were given."""
    return given(args, _VOCABULARY_OPTIONS) | (
        {"special_tokens": dict(args.special_tokens)} if args.special_tokens else {}
    )


def as_arguments(options: Mapping[str, Any]) -> argparse.Namespace:
    """The reverse of `vocabulary_options`."""
    return argparse.Namespace(**dict.fromkeys(_VOCABULARY_OPTIONS.split()) | dict(options))


def _only_first_exists(first: str, second: str) -> bool:
    from seqio_vocabs.core import storage

    return storage.exists(first) and not storage.exists(second)


def _arguments(source: str, args: argparse.Namespace, options: dict[str, Any]) -> dict[str, Any]:
    from seqio_vocabs.tokenizer.formats.tiktoken import ENCODINGS

    file, _, encoding = source.rpartition(":")
    # After a file that exists, an unknown name is a misspelled encoding, whose error lists the known ones.
    is_named = file and (encoding in ENCODINGS or (encoding.isidentifier() and _only_first_exists(file, source)))
    named = {"source": file, "encoding": encoding} if is_named else {"source": source}
    return vocabulary_options(args) | options | named


def load_vocabulary(source: str, args: argparse.Namespace, **options: Any) -> "TokenizerVocabulary":
    from seqio_vocabs.seqio_adapters.vocabularies.loading import load

    return load(**_arguments(source, args, options))


def load_tokenizer(source: str, args: argparse.Namespace) -> "Tokenizer":
    from seqio_vocabs.tokenizer.tokenizer import Tokenizer

    return Tokenizer.load(**{name: value for name, value in _arguments(source, args, {}).items() if name != "engine"})


def as_flags(options: Mapping[str, Any], args: argparse.Namespace) -> str:
    """The keyword arguments that an error advises, as this command's flags. A Task from Gin takes no such flag."""
    if getattr(args, "gin_file", None) or getattr(args, "module_import", None):
        return ""
    return shlex.join(as_words({name: value for name, value in options.items() if name in args}))


def as_words(options: Mapping[str, Any]) -> list[str]:
    """Options as the flags that give them."""
    words = []
    for name, value in options.items():
        if name in SWITCHES:
            words.append(f"--{name}" if value else f"--no{name}")
        elif isinstance(value, Mapping):
            words += (word for token, id in value.items() for word in (f"--{name}", f"{token}={id}"))
        else:
            words += f"--{name}", ",".join(value) if isinstance(value, list) else str(value)
    return words


def add_data_options(parser: argparse.ArgumentParser, required: bool) -> None:
    group = parser.add_argument_group("the data")
    group.add_argument(
        "--data",
        nargs="+",
        action="extend",
        required=required,
        metavar="FILES",
        help="the files, folders or patterns to read",
    )
    group.add_argument("--field", help='the field with the text (default: "text")')
    group.add_argument("--format", help="such as jsonl, text_file, parquet or flat (default: by the suffix)")
    group.add_argument("--delimiter", help="the character between the columns of CSV and TSV")
    group.add_argument(
        "--subset", help="the subset of a folder whose dataset card lists several (default: its default)"
    )
    add_switch(group, "all_files", "read every file of a folder or a pattern, whichever split or subset it is of")
    add_switch(group, "quoted", "quotes in CSV and TSV enclose a value (the default)")
    add_switch(group, "skip_bad_records", "leave bad records out and count them, instead of stopping")


def add_task_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("registering Tasks")
    group.add_argument(
        "--gin_file", action="append", default=[], metavar="FILE", help="a Gin file; repeat the flag for several"
    )
    group.add_argument(
        "--gin_bindings", action="append", default=[], metavar="BINDING", help="a Gin binding, also as --gin.NAME=VALUE"
    )
    add_list(group, "gin_search_paths", "folders in which to look for Gin files")
    group.add_argument(
        "--module_import",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers Tasks; repeat the flag for several",
    )
