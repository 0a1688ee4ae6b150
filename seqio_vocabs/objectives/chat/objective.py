"""The objective on conversations."""

import dataclasses
import hashlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.identity.describing import describe_plainly
from seqio_vocabs.objectives.base import LOSS_MASK, Example, Feature, Features, Objective, key_of, loss_mask
from seqio_vocabs.objectives.chat.encoder import LOSS_ON, ChatEncoder, Conversation, drops_bos, encode_conversations
from seqio_vocabs.objectives.chat.messages import (
    ASSISTANT,
    Messages,
    are_schemas,
    from_json,
    read_messages,
    read_tools,
    read_turns,
)
from seqio_vocabs.objectives.chat.sandbox import compiled
from seqio_vocabs.objectives.chat.template import check_options, choose_texts
from seqio_vocabs.sources.records import MISSING, Fields, look_up, no_field, wrong_type
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# ShareGPT's, with its system prompt; a prompt with its completion; and the tools in OpenAI's older form.
_OTHER_FIELDS = ("conversations", "system", "prompt", "completion", "functions")
RECORD_OPTIONS = "chat_template_kwargs"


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
        names = self.field, *_OTHER_FIELDS * (self.field == "messages"), self.tools_field, RECORD_OPTIONS
        return {name: "optional" for name in names if name}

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
        return with_setting(self._messages(record), record, self.tools_field, self.template_options)

    def _messages(self, record: Mapping[str, Any]) -> Messages:
        given = {name: value for name, value in record.items() if value is not None}
        if self.field in given:
            messages = read_messages(self.field, given[self.field])
            if given.get("system") and messages[0]["role"] != "system":
                warnings.warn('The field "system" beside "messages" is left out. Make it a message.', stacklevel=1)
            return messages
        if "conversations" in given:
            messages = read_messages("conversations", given["conversations"])
        elif "prompt" in given and "completion" in given:
            prompt = read_turns("prompt", given["prompt"], "user")
            messages = prompt if self.loss_on == "all" else without_loss(prompt)
            messages += read_turns("completion", given["completion"], ASSISTANT)
        else:
            cause = no_field(self.field, "any", given).cause.partition(" (")[0]
            raise BadRecordError(f"{cause}.", 'Give it that, "conversations", or "prompt" and "completion".')
        if given.get("system") and messages[0]["role"] != "system":
            messages.insert(0, *read_turns("system", given["system"], "system")[:1])
        return messages

    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> Example | None:
        return self._encode([record], tokenizer)[0]

    def encode_batch(self, records: Sequence[dict[str, Any]], tokenizer: Tokenizer) -> list[Example | None] | None:
        # A subclass that changes `encode` expects it to be called.
        return self._encode(records, tokenizer) if type(self).encode is Chat.encode else None

    def _encode(self, records: Sequence[dict[str, Any]], tokenizer: Tokenizer) -> list[Example | None]:
        encoded = encode_conversations(tokenizer, list(map(self.conversation, records)), self.template, self.loss_on)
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


def without_loss(prompt: Messages) -> Messages:
    return [message | {"weight": 0} if message["role"] == ASSISTANT else message for message in prompt]


def with_setting(messages: Messages, record: Mapping[str, Any], tools_field: str | None, options: Any) -> Conversation:
    own = from_json(record.get(RECORD_OPTIONS)) or {}
    if not isinstance(own, Mapping):
        raise wrong_type(RECORD_OPTIONS, own, "an object")
    tools = read_tools(record.get(tools_field)) if tools_field else None
    if tools_field and not tools and (functions := read_tools(record.get("functions"))):
        tools = [{"type": "function", "function": one} for one in functions] if are_schemas(functions) else functions
    return Conversation(messages, tools, {**(options or {}), **own})


def has_float_weight(messages: Any) -> bool:
    messages = from_json(messages) if messages is not MISSING else None
    weights = messages.get("weight") if isinstance(messages, Mapping) else None
    if isinstance(messages, list):
        weights = [message.get("weight") for message in messages if isinstance(message, Mapping)]
    return isinstance(weights, list) and any(isinstance(x, float) and not x.is_integer() for x in weights)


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
    parse_special_tokens: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The int32 ids and the float32 loss weights that `Chat` gives one conversation. It runs no TensorFlow op.

    Args:
        vocabulary: One from `load`, or a `Tokenizer`.
        messages: A list of messages, or a record such as `Chat` reads.
        parse_special_tokens: A message that spells a marker gets that token.
    """
    is_record = isinstance(messages, Mapping) and "role" not in messages
    record = {**(messages if is_record else {"messages": messages}), **({} if tools is None else {"tools": tools})}
    conversation = Chat(template_options=check_options(template_options), loss_on=loss_on).conversation(record)
    tokenizer = vocabulary.as_tokenizer().parsing(parse_special_tokens)
    return encode_conversations(tokenizer, [conversation], template, loss_on)[0]
