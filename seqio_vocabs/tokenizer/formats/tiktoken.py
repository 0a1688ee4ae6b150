"""Reads tiktoken rank files. They hold neither the pattern nor the special tokens: an Encoding does."""

import base64
import codecs
import dataclasses
from collections.abc import Iterable, Mapping

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.spec import BPE, AddedToken, Roles, Spec, Step, all_merges, list_tokens
from seqio_vocabs.core.text import spell_bytes
from seqio_vocabs.tokenizer.formats import regexes
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
from seqio_vocabs.tokenizer.formats.huggingface import check_ids


@dataclasses.dataclass(frozen=True)
class Encoding:
    pattern: str
    special_tokens: tuple[tuple[str, int], ...] = ()
    name: str | None = None
    ranks: int | None = None
    bos: str | None = None
    eos: str = "<|endoftext|>"
    pad: str | None = None
    nfc: bool = False
    embedding_size: int | None = None
    # Whether the user gave the special tokens. Then a config changes none of them.
    has_users_tokens: bool = False


def _numbered(first: int, *names: str) -> tuple[tuple[str, int], ...]:
    return tuple((f"<|{name}|>", id) for id, name in enumerate(" ".join(names).split(), first))


def _reserved(group: str, numbers: Iterable[int]) -> str:
    return " ".join(f"{group}reserved_special_token_{number}" for number in numbers)


_LLAMA3_TOKENS = _numbered(
    128_000,
    "begin_of_text end_of_text",
    _reserved("", range(2)),
    "finetune_right_pad_id step_id start_header_id end_header_id eom_id eot_id python_tag image",
    _reserved("", range(2, 246)),
)
_LLAMA4_TOKENS = _numbered(
    200_000,
    "begin_of_text end_of_text fim_prefix fim_middle fim_suffix header_start header_end eom eot step",
    _reserved("text_post_train_", range(6)),
    "python_start python_end finetune_right_pad",
    _reserved("text_post_train_", range(8, 69)),
    "image_start image_end",
    _reserved("vision_", range(2)),
    "tile_x_separator tile_y_separator",
    _reserved("vision_", range(2, 6)),
    "image vision_reserved_special_token_6 patch",
    _reserved("vision_", range(7, 1048)),
    _reserved("reasoning_", range(8)),
    "reasoning_thinking_start reasoning_thinking_end",
    _reserved("", range(904)),
)
_CL100K_TOKENS = _numbered(100_257, "endoftext fim_prefix fim_middle fim_suffix") + _numbered(100_276, "endofprompt")
_O200K_TOKENS = _numbered(199_999, "endoftext") + _numbered(200_018, "endofprompt")
_HARMONY_TOKENS = _numbered(
    199_998,
    "startoftext endoftext reserved_200000 reserved_200001 return constrain reserved_200004 channel start end message",
    "reserved_200009 reserved_200010 reserved_200011 call",
    *("endofprompt" if id == 200_018 else f"reserved_{id}" for id in range(200_013, 201_088)),
)
_QWEN2_TOKENS = _numbered(151_643, "endoftext im_start im_end")
_BEGIN, _END, _END_OF_TEXT = "<|begin_of_text|>", "<|end_of_text|>", "<|endoftext|>"

ENCODINGS = {
    str(encoding.name): encoding
    for encoding in (
        Encoding(regexes.GPT2, _numbered(50_256, "endoftext"), "gpt2", 50_256, bos="<|endoftext|>"),
        Encoding(regexes.CL100K, _CL100K_TOKENS, "cl100k_base", 100_256),
        Encoding(regexes.O200K, _O200K_TOKENS, "o200k_base", 199_998),
        Encoding(
            regexes.O200K, _HARMONY_TOKENS, "o200k_harmony", 199_998, "<|startoftext|>", "<|return|>", _END_OF_TEXT
        ),
        Encoding(regexes.LLAMA3, _LLAMA3_TOKENS, "llama3", 128_000, _BEGIN, _END, "<|finetune_right_pad_id|>"),
        Encoding(regexes.O200K, _LLAMA4_TOKENS, "llama4", 200_000, _BEGIN, _END, "<|finetune_right_pad|>"),
        Encoding(regexes.QWEN2, _QWEN2_TOKENS, "qwen2", 151_643, nfc=True, embedding_size=151_936),
    )
}


def choose_encoding(name: str | None, pattern: str | None, special_tokens: Mapping[str, int] | None) -> Encoding | None:
    """A named encoding, the user's own, or a named one with its pattern or special tokens replaced."""
    if name is not None and name not in ENCODINGS:
        raise VocabularyError(
            f"Unknown encoding {name!r}.", f"Pass one of {', '.join(ENCODINGS)}, or your own pattern."
        )
    if name is None and pattern is None:
        return None
    encoding = ENCODINGS[name] if name else Encoding(str(pattern))
    if special_tokens is not None:
        if not isinstance(special_tokens, Mapping):
            raise VocabularyError(
                "special_tokens must map each token's spelling to its id.",
                "Pass a dict, such as {'<|endoftext|>': 50256}.",
            )
        encoding = dataclasses.replace(encoding, special_tokens=tuple(special_tokens.items()), has_users_tokens=True)
    return dataclasses.replace(encoding, pattern=pattern or encoding.pattern)


def read(files: TokenizerFiles, encoding: Encoding | None) -> Spec:
    if encoding is None:
        raise VocabularyError(
            f"{files.path} is a tiktoken rank file, which doesn't say how to split text.",
            f"Pass encoding (one of {', '.join(ENCODINGS)}), or pattern and special_tokens.",
        )
    ranks = {}
    for number, line in enumerate(files.main.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise VocabularyError(
                    f"{files.path}, line {number}: not a base64 token and its rank. The file is cut off or damaged.",
                    "Download it again.",
                ) from None
    if encoding.ranks not in (None, len(ranks)):
        fitting = [name for name, other in ENCODINGS.items() if other.ranks == len(ranks)]
        hint = (
            f"Pass encoding={fitting[0]!r}."
            if fitting
            else "If the file is complete, pass its pattern and special_tokens."
        )
        raise VocabularyError(
            f"{files.path} has {len(ranks):,} ranks, but {encoding.name} has {encoding.ranks:,}.",
            hint,
            {"encoding": fitting[0]} if fitting else None,
        )
    return from_ranks(ranks, encoding, files.path)


def from_ranks(ranks: Mapping[bytes, int], encoding: Encoding, path: str) -> Spec:
    special = dict(encoding.special_tokens)
    ids = [*ranks.values(), *special.values()]
    check_ids(ids, path)
    if len(set(ids)) < len(ids):
        raise VocabularyError(f"{path}: two tokens share an id.", "Check the file and the special tokens' ids.")
    if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise VocabularyError(f"{path} is cut off or damaged: no token for byte {missing[0]}.", "Download it again.")
    vocab = {spell_bytes(token): rank for token, rank in sorted(ranks.items(), key=lambda item: item[1])}
    return Spec(
        "tiktoken",
        list_tokens(vocab),
        BPE(vocab, all_merges(list(vocab)), byte_level=True, ignore_merges=True),
        normalizers=(Step("NFC"),) if encoding.nfc else (),
        splitters=(regexes.split(regexes.from_fancy_regex(encoding.pattern), "Removed", invert=True),),
        decoders=(Step("ByteLevel"),),
        roles=Roles(*(special.get(token or "") for token in (encoding.pad, encoding.bos, encoding.eos))),
        embedding_size=encoding.embedding_size,
        native=(encoding.pattern, ranks),
    ).with_added(AddedToken(id, token, normalized=encoding.nfc) for token, id in special.items())
