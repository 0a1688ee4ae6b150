"""What a tokenizer's model expects around a text. packing/framing.py applies it to a Task's examples."""

import itertools
from typing import NamedTuple

from seqio_vocabs.core.layout import IdMap
from seqio_vocabs.core.spec import Spec

# A rank file doesn't say whether a BOS is added. Llama's and Mistral's code adds these two. gpt-oss has a BOS of
# another name, which nothing adds.
_ADDED_TO_RANKS = ("<|begin_of_text|>", "<s>")


class Framing(NamedTuple):
    """The ids that frame a sequence. A cache's manifest stores them. The defaults are SeqIO's, for any vocabulary."""

    pad_id: int = 0
    # What the tokenizer calls BOS, whether or not anything adds it.
    bos_id: int | None = None
    # What the tokenizer's library, or its makers' code, puts before every text.
    text_start: int | None = None
    # What a language model has before a document: `text_start`, or else a token that is both BOS and EOS.
    document_start: int | None = None
    # The first input of an encoder-decoder model's decoder, if the model's config names one.
    decoder_start: int | None = None
    # Whether it is like T5's own tokenizer: nothing begins a text, and in its own files 0 is padding and 1 is EOS.
    is_like_t5: bool = True
    # Whether `t5_start_tokens` has moved any id.
    is_renumbered: bool = False
    # How many tokens the library puts before a text, and after it.
    tokens_before: int = 0
    tokens_after: int = 0
    # Whether one of those is a language's code. Unlike <s> and [CLS], en_XX and eng_Latn aren't in brackets.
    adds_language: bool = False


def framing_of(layout: IdMap) -> Framing:
    spec, roles = layout.spec, layout.roles
    bos_id = roles.bos if spec.names_bos else None
    before, after = _fixed_ids(spec)
    if bos_id is not None and (spec.adds_bos or (spec.adds_bos is None and _makers_add_bos(spec, bos_id))):
        before = [bos_id]
    text_start = before[0] if before else None
    document_start = bos_id if text_start is None and bos_id == roles.eos else text_start
    pad_id = roles.pad or 0
    return Framing(
        pad_id=pad_id,
        bos_id=bos_id,
        text_start=text_start,
        document_start=document_start,
        decoder_start=spec.find(spec.decoder_start) if spec.decoder_start else None,
        is_like_t5=document_start is None and (pad_id, roles.eos) == (0, 1) and layout.to_source[:2].tolist() == [0, 1],
        is_renumbered=any(int(layout.to_source[id]) != id for id in roles if id is not None),
        tokens_before=len(before),
        tokens_after=len(after),
        adds_language=any(id not in roles and str(spec.tokens[id])[0] not in "<[" for id in before + after),
    )


def _fixed_ids(spec: Spec) -> tuple[list[int], list[int]]:
    """The ids that the post-processor of a tokenizer.json puts before one text, and after it."""
    slots = iter(spec.single_template)
    before = [id for slot in itertools.takewhile(lambda slot: slot.content != "A", slots) for id in slot.content]
    return list(map(int, before)), [int(id) for slot in slots for id in slot.content]


def _makers_add_bos(spec: Spec, bos_id: int) -> bool:
    """For files that have no post-processor, and whose config doesn't say."""
    if spec.library == "tiktoken":
        return spec.tokens[bos_id] in _ADDED_TO_RANKS
    # A SentencePiece model is trained with a BOS only to have it added, and a user's own object names one for that.
    return spec.library in ("sentencepiece", "python")
