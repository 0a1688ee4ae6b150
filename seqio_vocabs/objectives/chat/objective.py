"""The objective on conversations."""

import dataclasses
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.identity.describing import describe_plainly
from seqio_vocabs.objectives.base import LOSS_MASK, Example, Feature, Features, Objective, key_of, loss_mask
from seqio_vocabs.objectives.chat import layouts, switches
from seqio_vocabs.objectives.chat.encoder import LOSS_ON, ChatEncoder, drops_bos, encode_conversations
from seqio_vocabs.objectives.chat.layouts import Conversation
from seqio_vocabs.objectives.chat.messages import from_json
from seqio_vocabs.objectives.chat.sandbox import compiled
from seqio_vocabs.objectives.chat.template import check_options, choose_texts
from seqio_vocabs.sources import remarks
from seqio_vocabs.sources.records import MISSING, Fields, look_up
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Chat(Objective):
    """A conversation through a chat template: "targets", and a "loss_mask" on what the model must generate.

    Attributes:
        template: "chatml", the name of one of the tokenizer's, or a Jinja template. By default the tokenizer's own.
        tools_field: The field with the tools' JSON schemas, which a record may lack.
        template_options: More variables for the template, such as `enable_thinking`. "today" sets its date.
        loss_on: "assistant", "last" for the last answer alone, or "all".
        too_long: "truncate", "drop" or "error".
        float_weights: Whether the mask is float32 and not int32. By default it is if one of the first thousand
            records has a weight that isn't whole.
    """

    field: str = "messages"
    template: str | None = None
    _: dataclasses.KW_ONLY
    tools_field: str | None = "tools"
    template_options: Mapping[str, Any] | None = None
    loss_on: str = "assistant"
    too_long: str = "truncate"
    float_weights: bool | None = None

    def fields(self) -> Fields:
        return layouts.fields_of(self.field, self.tools_field)

    def _later_fields(self) -> tuple[str, ...]:
        return layouts.later_fields_of(self.field)

    def fitted_to(self, records: Iterable[dict[str, Any]]) -> Self:
        if self.float_weights is not None:
            return self
        values = (look_up(record, name) for record in records for name in self.fields())
        return dataclasses.replace(self, float_weights=any(map(has_float_weight, values)) or None)

    def features(self, tokenizer: Tokenizer) -> Features:
        check_template(tokenizer, self.template, self.template_options)
        if self.loss_on not in LOSS_ON:
            raise DataError(f"loss_on is {self.loss_on!r}.", f"Pass one of {', '.join(LOSS_ON)}.")
        return {"targets": Feature(), LOSS_MASK: loss_mask("float32" if self.float_weights else "int32")}

    def _lacks_bos(self, tokenizer: Tokenizer) -> bool:
        return drops_bos(tokenizer)

    def cache_key(self, tokenizer: Tokenizer) -> dict[str, Any]:
        key = {
            "objective": "chat",
            "field": self.field,
            **template_key(tokenizer, self.template, self.template_options),
        }
        key |= {
            name: getattr(self, name)
            for name in ("tools_field", "loss_on")
            if getattr(self, name) != getattr(Chat, name)
        }
        return key_of(self, Chat, key, tokenizer)

    def conversation(self, record: Mapping[str, Any]) -> Conversation:
        """The messages, tools and options in a record. Override this for another layout."""
        messages = layouts.messages_of(record, self.field, prompt_has_loss=self.loss_on == "all")
        return layouts.with_setting(messages, record, self.tools_field, self.template_options)

    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> Example | None:
        return self._encode([record], tokenizer)[0]

    def encode_batch(self, records: Sequence[dict[str, Any]], tokenizer: Tokenizer) -> list[Example | None] | None:
        # A subclass that changes `encode` expects it to be called.
        return self._encode(records, tokenizer) if type(self).encode is Chat.encode else None

    def _encode(self, records: Sequence[dict[str, Any]], tokenizer: Tokenizer) -> list[Example | None]:
        conversations = map(self.conversation, remarks.each_record(records))
        encoded = encode_conversations(tokenizer, conversations, self.template, self.loss_on)
        return [
            {"targets": ids, LOSS_MASK: as_mask(weights, self.float_weights)} if weights.any() else None
            for ids, weights in encoded
        ]

    def doubt_about_release(self, tokenizer: Tokenizer) -> str | None:
        """Why a cache that release 0.1.0 made with this template may hold other ids or masks than it would now."""
        text, for_tools = choose_texts(tokenizer.spec, self.template)
        program, markers = compiled(text), tokenizer.tables.shared(ChatEncoder, text).markers
        special = {token.content for token in tokenizer.spec.added if token.special}
        reasons = {
            "tools and calls": text != for_tools or "tool" in text,
            "reasoning": "think" in text or "reasoning" in text,
            "generation blocks": program.has_blocks,
            "spaces after markers": tokenizer.spec.prefix_after_markers,
            "the date": "strftime_now" in program.names,
            "markers that aren't special tokens": any(name in text and name not in special for name in markers.ids),
        }
        found = [reason for reason, applies in reasons.items() if applies]
        return f"release 0.1.0 made it, which got this template's {' and '.join(found)} wrong" if found else None


def has_float_weight(messages: Any) -> bool:
    messages = from_json(messages) if messages is not MISSING else None
    # A list of messages, one message, or an object of lists.
    objects = (one for one in (messages if isinstance(messages, list) else [messages]) if isinstance(one, Mapping))
    values = (one[name] for one in objects for name in switches.WEIGHTS if name in one)
    weights = (weight for value in values for weight in (value if isinstance(value, list) else [value]))
    return any(isinstance(weight, float) and not weight.is_integer() for weight in weights)


def as_mask(weights: np.ndarray, are_floats: bool | None) -> np.ndarray:
    if are_floats:
        return weights
    if ((mask := weights.astype(np.int32)) != weights).any():
        raise BadRecordError("a message's weight isn't whole, and the mask is int32.", "Pass float_weights=True.")
    return mask


def check_template(tokenizer: Tokenizer, template: str | None, options: Any) -> None:
    check_options(options)
    for text in choose_texts(tokenizer.spec, template):
        compiled(text)


def template_key(tokenizer: Tokenizer, template: str | None, options: Any) -> dict[str, Any]:
    text, for_tools = (
        f"sha256:{hashlib.sha256(x.encode()).hexdigest()[:16]}" for x in choose_texts(tokenizer.spec, template)
    )
    key = {"template": text} | ({} if for_tools == text else {"template_for_tools": for_tools})
    key |= {"legacy": "true"} if tokenizer.spec.prefix_after_markers else {}
    return key | (describe_plainly({"template_options": options}) if options else {})


def encode_chat(
    vocabulary: Any,
    messages: Any,
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    template: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    loss_on: str = "assistant",
    parse_special_tokens: bool | Collection[str] = False,
    add_generation_prompt: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The int32 ids and the float32 loss weights that `Chat` gives one conversation. It runs no TensorFlow op.

    Args:
        vocabulary: One from `load`, or a `Tokenizer`.
        messages: A list of messages, or a record such as `Chat` reads.
        parse_special_tokens: A message that spells a marker gets that token. A list names the markers that do.
        add_generation_prompt: End with what the template writes before an answer. Then none has to be there.
    """
    is_record = isinstance(messages, Mapping) and "role" not in messages
    record = {**(messages if is_record else {"messages": messages}), **({} if tools is None else {"tools": tools})}
    read = layouts.messages_of(
        record, "messages", prompt_has_loss=loss_on == "all", needs_answer=not add_generation_prompt
    )
    conversation = layouts.with_setting(read, record, "tools", check_options(template_options))
    tokenizer = vocabulary.as_tokenizer().parsing(parse_special_tokens)
    return encode_conversations(tokenizer, [conversation], template, loss_on, add_generation_prompt)[0]
