"""Encodes conversations, each through the template that it needs, and tokenizes many of them in one call."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.objectives.chat.encoder import ChatEncoder, Rendered, WeightedIds, drops_bos
from seqio_vocabs.objectives.chat.layouts import Conversation
from seqio_vocabs.objectives.chat.messages import are_schemas
from seqio_vocabs.objectives.chat.sandbox import compiled
from seqio_vocabs.objectives.chat.template import choose_texts
from seqio_vocabs.sources import remarks
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

LOSS_ON = ("assistant", "last", "all")


class Answer(NamedTuple):
    """One of the assistant's turns as a model generates it, and the token that then stops it."""

    text: str
    stop: int | None


def encode_conversations(
    tokenizer: Tokenizer,
    conversations: Iterable[Conversation],
    template: str | None,
    loss_on: str,
    prompts: bool = False,
) -> list[WeightedIds]:
    """With `prompts`, each ends in the generation prompt."""

    def render(encoder: ChatEncoder, conversation: Conversation) -> list[Rendered]:
        return [encoder.render(conversation, loss_on, tokenizer, prompts)]

    return [encoded for (encoded,) in _encode_each(tokenizer, conversations, template, loss_on, render)]


def encode_with_all_reasoning(
    tokenizer: Tokenizer, conversations: Iterable[Conversation], template: str | None, loss_on: str
) -> list[list[WeightedIds]]:
    """Each conversation as one or more sequences, which together train each answer once, with its reasoning.

    Templates such as Qwen 3's print an answer's reasoning only until the next question. So such an answer gets a
    sequence that ends with it, as the model would write it, and has no loss in the longer ones.
    """

    def render(encoder: ChatEncoder, conversation: Conversation) -> list[Rendered]:
        return encoder.render_with_all_reasoning(conversation, loss_on, tokenizer)

    return _encode_each(tokenizer, conversations, template, loss_on, render)


def _encode_each(
    tokenizer: Tokenizer,
    conversations: Iterable[Conversation],
    template: str | None,
    loss_on: str,
    render: Callable[[ChatEncoder, Conversation], list[Rendered]],
) -> list[list[WeightedIds]]:
    """Renders the conversations one by one, and tokenizes all that a template has written in one call."""
    if loss_on not in LOSS_ON:
        raise DataError(f"loss_on is {loss_on!r}.", f"Pass one of {', '.join(LOSS_ON)}.")
    texts = choose_texts(tokenizer._spec, template)
    encoded: list[list[WeightedIds]] = []
    by_encoder: dict[ChatEncoder, list[tuple[int, Rendered]]] = {}
    for index, given in enumerate(conversations):
        encoder, conversation = _encoder_for(tokenizer, given, texts)
        encoded.append([])
        for rendered in render(encoder, conversation):
            by_encoder.setdefault(encoder, []).append((index, _remarked_on(rendered)))
    for encoder, batch in by_encoder.items():
        for (index, _), sequence in zip(batch, encoder.encode([rendered for _, rendered in batch]), strict=True):
            encoded[index].append(sequence)
    return encoded


def _remarked_on(rendered: Rendered) -> Rendered:
    for remark in rendered.left_out:
        remarks.add(remark)
    return rendered


def encode_prompt(tokenizer: Tokenizer, conversation: Conversation, template: str | None) -> tuple[np.ndarray, str]:
    """The ids and the text of a conversation with the generation prompt. No turn has to be placed for that."""
    encoder, conversation = _encoder_for(tokenizer, conversation, choose_texts(tokenizer._spec, template))
    rendered = _remarked_on(encoder.render(conversation, None, tokenizer, prompts=True))
    return encoder.encode([rendered])[0][0], "".join(rendered.parts)


def default_encoder(tokenizer: Tokenizer, template: str | None) -> ChatEncoder:
    """That of a conversation without tools."""
    return tokenizer._tables.shared(ChatEncoder, choose_texts(tokenizer._spec, template)[0])


def is_whole_sequence(tokenizer: Tokenizer, template: str | None) -> bool:
    """Whether a conversation's ids are all that the template wrote. They aren't where `drops_bos` took its BOS."""
    return not (drops_bos(tokenizer._spec) and default_encoder(tokenizer, template).writes_bos)


def last_answer(tokenizer: Tokenizer, conversation: Conversation, template: str | None) -> Answer:
    encoder, conversation = _encoder_for(tokenizer, conversation, choose_texts(tokenizer._spec, template))
    messages = [{key: value for key, value in message.items() if key != "weight"} for message in conversation.messages]
    parts, spans, *_ = _remarked_on(encoder.render(conversation._replace(messages=messages), "last", tokenizer))
    text = "".join("".join(parts)[start:end] for start, end, weight in spans if weight).rstrip()
    stop = max((name for name in parts[1::2] if text.endswith(name)), key=len, default="")
    return Answer(text.removesuffix(stop), encoder.markers.ids.get(stop))


def _encoder_for(
    tokenizer: Tokenizer, conversation: Conversation, texts: tuple[str, str]
) -> tuple[ChatEncoder, Conversation]:
    conversation = _with_checked_tools(conversation, texts[1])
    return tokenizer._tables.shared(ChatEncoder, texts[conversation.tools is not None]), conversation


def _with_checked_tools(conversation: Conversation, template: str) -> Conversation:
    if conversation.tools is None or are_schemas(conversation.tools):
        return conversation
    if "tools" in compiled(template).names:
        raise BadRecordError(
            f"the tools are {conversation.tools!r:.60}, not a list of JSON schemas.",
            "Fix them, or pass tools_field=None.",
        )
    cause = "the field with the tools holds no JSON schemas, and is left out."
    remarks.add(remarks.Remark("left_out_tools", cause, "Fix them, or pass tools_field=None.", str(conversation.tools)))
    return conversation._replace(tools=None)
