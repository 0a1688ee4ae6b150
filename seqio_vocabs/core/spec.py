"""A frozen description of a tokenizer, whatever file it came from."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.text import SPACE_MARK


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """A token that is matched in the text before the model runs."""

    id: int
    content: str
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False
    # An ordinary token that the user named as special: the model still gives it for ordinary text.
    ordinary: bool = False
    # For a token that a config adds to a SentencePiece model with a dummy prefix. transformers cuts the text at the
    # token, and adds the prefix only to the "first" part of the text, or "always".
    prepend_scheme: Literal["first", "always"] | None = None


class Pattern(NamedTuple):
    text: str
    # "oniguruma" also stands for every regex that reads the same in both dialects.
    syntax: Literal["literal", "oniguruma", "fancy_regex"] = "oniguruma"


@dataclasses.dataclass(frozen=True)
class Step:
    """One normalizer, splitter or decoder. Kinds and settings are named as in tokenizer.json."""

    kind: str
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.settings[name]


@dataclasses.dataclass(frozen=True, eq=False)
class BPE:
    vocab: Mapping[str, int]
    merges: Sequence[tuple[str, str]]
    byte_level: bool = False
    ignore_merges: bool = False
    byte_fallback: bool = False
    fuse_unk: bool = False
    unk_token: str | None = None
    continuing_subword_prefix: str = ""
    end_of_word_suffix: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Unigram:
    vocab: Mapping[str, int]
    scores: Mapping[str, float]
    unk_token: str | None
    byte_fallback: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class WordPiece:
    vocab: Mapping[str, int]
    unk_token: str
    continuing_subword_prefix: str = "##"
    max_input_chars_per_word: int = 100


@dataclasses.dataclass(frozen=True, eq=False)
class WordLevel:
    vocab: Mapping[str, int]
    unk_token: str


@dataclasses.dataclass(frozen=True, eq=False)
class SentencePiece:
    """A whole SentencePiece model: it normalizes, splits and decodes by itself."""

    vocab: Mapping[str, int]
    proto: Any
    fast_kernel: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Foreign:
    """A user's object, known only by what it does."""

    vocab: Mapping[str, int]
    tokenizer: Any
    # Our id for each of the object's own. Spellings can't tell, since several ids may share one.
    ids: Sequence[int]
    behaviour: str


Model = BPE | Unigram | WordPiece | WordLevel | SentencePiece | Foreign


class Roles(NamedTuple):
    pad: int | None = None
    bos: int | None = None
    eos: int | None = None
    unk: int | None = None


class Slot(NamedTuple):
    """A place in a template: text "A", text "B" or fixed ids."""

    content: Literal["A", "B"] | tuple[int, ...]
    type_id: int = 0


class ConfigConflict(NamedTuple):
    cause: str
    # Whether the config describes another tokenizer file of the model, as XLM-R's does. Someone who names this very
    # file then gets the ids that they asked for.
    is_of_other_file: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    # The library whose results are the right ones.
    library: Literal["tokenizers", "tiktoken", "sentencepiece", "python"]
    # By id; None where an id is unused.
    tokens: Sequence[str | None]
    model: Model
    added: tuple[AddedToken, ...] = ()
    normalizers: tuple[Step, ...] = ()
    splitters: tuple[Step, ...] = ()
    # None joins the tokens with spaces.
    decoders: tuple[Step, ...] | None = None
    roles: Roles = dataclasses.field(default_factory=Roles)
    single_template: tuple[Slot, ...] = (Slot("A"),)
    pair_template: tuple[Slot, ...] = (Slot("A"), Slot("B", 1))
    chat_template: str | None = None
    embedding_size: int | None = None
    # For chat templates: the others beside the default one, and the tokens that variables such as `cls_token` name.
    named_templates: Mapping[str, str] = dataclasses.field(default_factory=dict)
    named_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # A config's "legacy": transformers gives the text after each of a template's markers the model's dummy prefix.
    prefix_after_markers: bool = False
    # Whether a BOS goes before each text, where a config's "add_bos_token" or the user says so.
    adds_bos: bool | None = None
    # False if the tokenizer's config says that it has no BOS, though the model's config gives one an id, as Qwen's do.
    names_bos: bool = True
    # The token with which the model's config starts the decoder of an encoder-decoder model.
    decoder_start: str | None = None
    # How the config beside the tokenizer asks for other ids than its library gives, if it does.
    conflict: ConfigConflict | None = None
    # The tokenizer as its library takes it, so that the python engine doesn't depend on our reading of it.
    native: Any = None
    # For a saved vocabulary: the tokens that were added to it, and the source ids of those that moved.
    extra_tokens: tuple[str, ...] = ()
    source_ids: Mapping[int, int] = dataclasses.field(default_factory=dict)

    @lazy
    def ids(self) -> Mapping[str, int]:
        return {**self.model.vocab, **{token.content: token.id for token in self.added}}

    def find(self, token: str) -> int | None:
        """The id of a special token, which SentencePiece may store with a space mark."""
        if token not in self.ids and isinstance(self.model, SentencePiece):
            token = (" " + token).replace(" ", SPACE_MARK)
        return self.ids.get(token)

    @lazy
    def hidden_ids(self) -> frozenset[int]:
        """Special tokens that the model must not give for text that only spells them."""
        return frozenset(
            token.id for token in self.added if token.special and not token.ordinary and len(token.content) > 1
        )

    def with_added(self, tokens: Iterable[AddedToken]) -> "Spec":
        """Adds `tokens`, each in place of any added token with its id."""
        added = {token.id: token for token in (*self.added, *tokens)}
        spellings = list(self.tokens) + [None] * (max(added, default=0) + 1 - len(self.tokens))
        for token in added.values():
            spellings[token.id] = token.content
        return dataclasses.replace(self, tokens=spellings, added=tuple(added[id] for id in sorted(added)))


def list_tokens(vocab: Mapping[str, int]) -> list[str | None]:
    tokens: list[str | None] = [None] * (max(vocab.values(), default=-1) + 1)
    for token, id in vocab.items():
        tokens[id] = token
    return tokens


def all_merges(tokens: Sequence[str]) -> list[tuple[str, str]]:
    """The merge list that equals "join the neighbours that make the earliest of `tokens`".

    Of a token's splits only one can ever meet in a text, so their order among themselves is free.
    """
    known = set(tokens)
    return [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
