"""The summary of a vocabulary that several commands print."""

import argparse
import shutil
from typing import TYPE_CHECKING, Any

from seqio_vocabs.cli import flags, terminal
from seqio_vocabs.cli.spans import spans_of

if TYPE_CHECKING:
    from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# Black on pale blue, yellow, green, pink and grey.
_COLOURS = tuple(f"38;5;16;48;5;{colour}" for colour in (153, 229, 157, 218, 252))
_MOST_SPECIAL_TOKENS = 20


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, metavar="DIR", help="the folder to write")
    flags.add_switch(parser, "overwrite", "replace files of the same names in that folder")


def kind_of(tokenizer: "Tokenizer") -> str:
    from seqio_vocabs.core.spec import BPE, SentencePiece
    from seqio_vocabs.tokenizer.formats.sentencepiece import TrainerSpec

    spec = tokenizer._spec
    if isinstance(spec.model, SentencePiece):
        name = TrainerSpec.ModelType.Name(spec.model.proto.trainer_spec.model_type)
        return f"SentencePiece {name if name == 'BPE' else name.title()}"
    name = "byte-level BPE" if isinstance(spec.model, BPE) and spec.model.byte_level else type(spec.model).__name__
    return f"{name} ({spec.library})"


def roles_of(tokenizer: "Tokenizer") -> dict[str, dict[str, Any] | None]:
    ids = {role: getattr(tokenizer, f"{role}_id") for role in ("pad", "bos", "eos", "unk")}
    return {role: None if id is None else {"id": id, "token": tokenizer.id_to_token(id)} for role, id in ids.items()}


def special_tokens(tokenizer: "Tokenizer") -> dict[int, str]:
    spec = tokenizer._spec
    ids = {token.id for token in spec.added if token.special} | {id for id in spec.roles if id is not None}
    return {id: str(spec.tokens[id]) for id in sorted(ids)}


def print_special_tokens(tokenizer: "Tokenizer") -> None:
    """Prints the tokens that have a role, the first few other special tokens, and the range of the sentinels."""
    roles = {role: found["id"] for role, found in roles_of(tokenizer).items() if found}
    sentinels = [tokenizer.sentinel_id(index) for index in range(tokenizer.extra_ids)]
    tokens = special_tokens(tokenizer)
    others = sorted(tokens.keys() - {*sentinels, *roles.values()})
    rows: list[tuple[object, ...]] = [("id", "special token", "role")]
    for id in sorted({*roles.values(), *others[:_MOST_SPECIAL_TOKENS]}):
        rows.append((str(id), tokenizer.id_to_token(id), ", ".join(role for role in roles if roles[role] == id)))
    if sentinels:
        last = len(sentinels) - 1
        rows.append((f"{sentinels[0]} to {sentinels[last]}", f"<extra_id_0> to <extra_id_{last}>", "sentinels"))
    terminal.print_table(rows if len(rows) > 1 else [("no special tokens",)])
    if hidden := others[_MOST_SPECIAL_TOKENS:]:
        print(f"and {len(hidden):,} more, which `seqio-vocabs inspect --json` lists")


def print_tokens(tokenizer: "Tokenizer", ids: list[int]) -> None:
    """Prints each token above its id. Without colour, bars separate the tokens."""
    columns = shutil.get_terminal_size().columns
    gap = " " if terminal.has_colour() else "|"
    upper: list[str] = []
    lower: list[str] = []
    used = 0
    for index, span in enumerate(spans_of(tokenizer, ids)):
        text, numbers = terminal.visible(span.text), " ".join(map(str, span.ids))
        width = max(terminal.width(text), len(numbers))
        if used and used + width > columns:
            print(gap.join(upper).rstrip(" "), gap.join(lower).rstrip(), sep="\n")
            upper, lower, used = [], [], 0
        upper.append(terminal.styled(text, _COLOURS[index % len(_COLOURS)]) + " " * (width - terminal.width(text)))
        lower.append(numbers.ljust(width))
        used += width + 1
    if upper:
        print(gap.join(upper).rstrip(" "), gap.join(lower).rstrip(), sep="\n")
