"""Where each token lies among the model's ids: start tokens, extra tokens and sentinels."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.spec import AddedToken, Foreign, Roles, SentencePiece, Slot, Spec

NEW_PAD_TOKEN = "<|pad|>"
EMBEDDING_MULTIPLE = 128


@dataclasses.dataclass(frozen=True)
class LayoutOptions:
    extra_ids: int = 0
    reverse_extra_ids: bool = True
    extra_tokens: Sequence[str] = ()
    sentinels_last: bool = True
    t5_start_tokens: bool = False
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    embedding_size: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.extra_tokens, str):
            raise VocabularyError(
                "extra_tokens takes a list, and got a single string.", f"Pass extra_tokens=[{self.extra_tokens!r}]."
            )
        if isinstance(self.extra_tokens, set | frozenset):  # Its order differs from process to process.
            object.__setattr__(self, "extra_tokens", sorted(self.extra_tokens, key=str))
        # Gin passes lists, and SeqIO's class takes None for no sentinels.
        object.__setattr__(self, "extra_tokens", tuple(dict.fromkeys(self.extra_tokens or ())))
        object.__setattr__(self, "extra_ids", self.extra_ids or 0)
        if not isinstance(self.extra_ids, int) or self.extra_ids < 0:
            raise VocabularyError(f"extra_ids is {self.extra_ids!r}.", "Pass the number of sentinels, such as 100.")
        for token in (*self.extra_tokens, *self.named_roles.values()):
            if not isinstance(token, str) or not token:
                raise VocabularyError(f"{token!r} can't be a token.", "Pass its spelling, such as '<|im_end|>'.")

    @property
    def named_roles(self) -> dict[str, str]:
        named = {"pad": self.pad_token, "bos": self.bos_token, "eos": self.eos_token}
        return {role: token for role, token in named.items() if token is not None}

    def as_arguments(self) -> str:
        """The options that differ from their defaults, as in `, extra_ids=100`."""
        fields = dataclasses.fields(self)
        return "".join(f", {f.name}={value!r}" for f in fields if (value := getattr(self, f.name)) != f.default)


def sentinel_name(index: int) -> str:
    return f"<extra_id_{index}>"


class IdMap:
    """Maps a tokenizer's source ids to model ids, and back.

    The map is a permutation of `range(size)`. A token that the source lacks has, as its source id, the id that it
    would get without T5's start tokens; a new pad token has the last.
    """

    def __init__(self, source: Spec, options: LayoutOptions) -> None:
        self.source = source
        extended = _add_tokens(source, options)
        order = list(range(len(extended.tokens)))
        if options.t5_start_tokens:
            extended = _with_pad_for_t5(extended)
            order = _t5_order(extended, len(source.tokens))
        # By model id, the id in the file that was loaded.
        self.order = np.array(order, np.int32)
        self.spec = _renumber(extended, self.order)
        self.size = len(order)
        self.sentinel_ids = _sentinel_ids(self.spec)

        first_ids = np.arange(self.size, dtype=np.int32)
        first_ids[list(source.source_ids)] = list(source.source_ids.values())
        self.to_source = first_ids[self.order]
        self.from_source = np.argsort(self.to_source).astype(np.int32)

    @property
    def roles(self) -> Roles:
        roles = self.spec.roles
        if roles.pad is not None:
            return roles
        return roles._replace(pad=0 if isinstance(self.spec.model, SentencePiece) else roles.eos)


def _sentinel_ids(spec: Spec) -> tuple[int, ...]:
    ids: list[int] = []
    while (id := spec.find(sentinel_name(len(ids)))) is not None:
        ids.append(id)
    return tuple(ids)


def _add_tokens(source: Spec, options: LayoutOptions) -> Spec:
    sentinels = [sentinel_name(index) for index in range(max(options.extra_ids, len(_sentinel_ids(source))))]
    if options.reverse_extra_ids:
        sentinels.reverse()
    extras = list(options.extra_tokens)
    # A SentencePiece model's own control pieces stay out of the text's reach when they get another role.
    control = {id for id in source.roles if id is not None and isinstance(source.model, SentencePiece)}
    extras += [token for token in options.named_roles.values() if source.find(token) not in control]
    existing = {token.id: token for token in source.added}
    added: dict[str, AddedToken] = {}
    next_id = len(source.tokens)
    for name in dict.fromkeys(extras + sentinels if options.sentinels_last else sentinels + extras):
        id = source.find(name)
        if id is None:
            added[name] = AddedToken(next_id, name)
            next_id += 1
        elif id in existing:
            added[name] = dataclasses.replace(existing[id], special=True)
        else:
            added[name] = AddedToken(id, name, ordinary=name not in sentinels and id not in source.roles)
    spec = source.with_added(added.values())
    roles = source.roles._replace(**{role: spec.find(token) for role, token in options.named_roles.items()})
    extra_tokens = tuple(dict.fromkeys((*source.extra_tokens, *options.extra_tokens)))
    if options.bos_token:
        spec = dataclasses.replace(spec, adds_bos=True, names_bos=True)
    return dataclasses.replace(spec, roles=roles, extra_tokens=extra_tokens)


def _with_pad_for_t5(spec: Spec) -> Spec:
    """Gives `spec` a pad token that can lie at 0."""
    pad, bos, eos, _ = spec.roles
    if eos is None:
        raise VocabularyError(
            "t5_start_tokens=True puts EOS at 1, but this tokenizer's files name no EOS.",
            "Pass eos_token, such as eos_token='[SEP]' or eos_token='<|endoftext|>'.",
        )
    if pad is not None and pad != eos:
        return spec
    if isinstance(spec.model, SentencePiece) and bos not in (None, eos, *(token.id for token in spec.added)):
        return dataclasses.replace(spec, roles=spec.roles._replace(pad=bos))
    name = NEW_PAD_TOKEN
    while spec.find(name) is not None:
        name = name.replace("|>", "_|>")
    token = AddedToken(len(spec.tokens), name)
    return dataclasses.replace(spec.with_added([token]), roles=spec.roles._replace(pad=token.id))


def _t5_order(spec: Spec, source_size: int) -> list[int]:
    pad, _, eos, unk = spec.roles
    front = [id for id in dict.fromkeys((pad, eos, unk)) if id is not None]
    displaced = [id for id in range(len(front)) if id not in front]
    order = front + list(range(len(front), source_size))
    for vacated in sorted(id for id in front if len(front) <= id < source_size):
        order[vacated] = displaced.pop(0)
    return order + displaced + [id for id in range(source_size, len(spec.tokens)) if id not in front]


def _renumber(spec: Spec, order: np.ndarray) -> Spec:
    new_ids: list[int] = np.argsort(order).tolist()

    def template(slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
        return tuple(
            slot if isinstance(slot.content, str) else Slot(tuple(new_ids[id] for id in slot.content), slot.type_id)
            for slot in slots
        )

    model = dataclasses.replace(spec.model, vocab={token: new_ids[id] for token, id in spec.model.vocab.items()})
    if isinstance(model, Foreign):
        model = dataclasses.replace(model, ids=[new_ids[id] for id in model.ids])
    added = (dataclasses.replace(token, id=new_ids[token.id]) for token in spec.added)
    return dataclasses.replace(
        spec,
        tokens=[spec.tokens[id] for id in order.tolist()],
        model=model,
        added=tuple(sorted(added, key=lambda token: token.id)),
        roles=Roles(*(None if id is None else new_ids[id] for id in spec.roles)),
        single_template=template(spec.single_template),
        pair_template=template(spec.pair_template),
    )


def embedding_size(size: int, asked: int | None, configured: int | None) -> int:
    if asked is not None:
        if asked < size:
            raise VocabularyError(
                f"embedding_size={asked} is too small for the vocabulary's {size} ids.", f"Pass {size} or more."
            )
        return asked
    if configured is not None and configured >= size:
        return configured
    return round_up_embedding(size)


def round_up_embedding(size: int) -> int:
    return -(-size // EMBEDDING_MULTIPLE) * EMBEDDING_MULTIPLE
