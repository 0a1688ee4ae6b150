"""The objective on conversations."""

import dataclasses
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.core.identity.comparing import always_stored
from seqio_vocabs.core.identity.describing import describe_plainly
from seqio_vocabs.objectives.base import LOSS_MASK, ExampleList, Feature, Features, Objective, key_of, loss_mask
from seqio_vocabs.objectives.chat import layouts, switches
from seqio_vocabs.objectives.chat.conversations import (
    LOSS_ON,
    encode_conversations,
    encode_with_all_reasoning,
    is_whole_sequence,
)
from seqio_vocabs.objectives.chat.encoder import WeightedIds, drops_bos
from seqio_vocabs.objectives.chat.layouts import Conversation
from seqio_vocabs.objectives.chat.messages import from_json
from seqio_vocabs.objectives.chat.sandbox import compiled
from seqio_vocabs.objectives.chat.template import check_options, choose_texts
from seqio_vocabs.sources import remarks
from seqio_vocabs.sources.records import MISSING, Fields, look_up
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Chat(Objective):
    """Conversations, rendered with a chat template. This is the objective "chat".

    Each example has "targets", the ids that transformers' `apply_chat_template` gives, and a "loss_mask" on what the
    model must generate. The mask runs from the end of the generation prompt through the token that ends the turn, and
    covers the turn's reasoning and tool calls. A message's `weight` scales its loss.

    A record may hold "messages" in OpenAI's or Anthropic's form, ShareGPT's "conversations", "prompt" and "completion",
    or Alpaca's "instruction", "input", "output" and "history". A field "system" is the system prompt, unless the
    messages begin with one. Text that the template leaves out is counted in `task.counts()`.

    Args:
        field: The field that holds the messages.
        template: The name of one of the tokenizer's templates, the text of a Jinja template, or "chatml". By default it
            is the tokenizer's own template, or its "tool_use" template for a record with tools.
        tools_field: The field that holds the tools' JSON schemas. A record may lack it. An empty list reaches the
            template as an empty list.
        template_options: More variables for the template, such as `enable_thinking`. A record's "chat_template_kwargs"
            override them. The template's date is 2024-07-26, unless "today" gives another.
        loss_on: Which tokens have loss: "assistant" for every answer, "last" for the last answer, or "all".
        too_long: What happens to a conversation that is longer than the sequence length: "truncate", "drop" or "error".
            One that has no loss left after truncation is dropped and counted.
        float_weights: Whether the mask is float32, and not int32. By default it is if one of the first 1,000 records
            has a weight that isn't a whole number.
        other_roles: Roles of your own, such as "narrator", which are printed without loss. A role that neither this
            nor the template names makes a bad record, since it may be a misspelled "assistant".
        split_at_reasoning: Templates such as Qwen 3's leave out the reasoning of all answers but the last. By default
            each such answer gets an example of its own, which ends with it, so that every answer is trained once, as
            the model would write it. With False a conversation is always one example.

    Examples:
        >>> chat = sv.Chat(template="chatml")
        >>> tokenizer = sv.tasks.DEMO_VOCABULARY.as_tokenizer()
        >>> example = chat.encode({"prompt": "When is low tide?", "completion": "At six."}, tokenizer)
        >>> tokenizer.decode(example["targets"][example["loss_mask"] > 0], skip_special_tokens=True)
        'At six.'
    """

    field: str = "messages"
    template: str | None = None
    _: dataclasses.KW_ONLY
    tools_field: str | None = "tools"
    template_options: Mapping[str, Any] | None = None
    loss_on: str = "assistant"
    too_long: str = "truncate"
    float_weights: bool | None = None
    other_roles: Sequence[str] = ()
    split_at_reasoning: bool = True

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

    def _is_sequence(self, tokenizer: Tokenizer) -> bool:
        return is_whole_sequence(tokenizer, self.template)

    def _lacks_bos(self, tokenizer: Tokenizer) -> bool:
        return drops_bos(tokenizer._spec)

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
        key |= always_stored(other_roles=sorted(self.other_roles), split_at_reasoning=self.split_at_reasoning)
        return key_of(self, Chat, key, tokenizer)

    def conversation(self, record: Mapping[str, Any]) -> Conversation:
        """Returns the messages, tools and template options in `record`. Override this to read other records."""
        messages = layouts.messages_of(record, self.field, prompt_has_loss=self.loss_on == "all")
        return layouts.with_setting(messages, record, self.tools_field, self.template_options, self.other_roles)

    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> Any:
        return self._encode([record], tokenizer)[0]

    def encode_batch(self, records: Sequence[dict[str, Any]], tokenizer: Tokenizer) -> list[ExampleList] | None:
        # A subclass that changes `encode` expects it to be called.
        return self._encode(records, tokenizer) if type(self).encode is Chat.encode else None

    def _encode(self, records: Sequence[dict[str, Any]], tokenizer: Tokenizer) -> list[ExampleList]:
        conversations = map(self.conversation, remarks.each_record(records))
        if self.split_at_reasoning:
            encoded = encode_with_all_reasoning(tokenizer, conversations, self.template, self.loss_on)
        else:
            encoded = [[one] for one in encode_conversations(tokenizer, conversations, self.template, self.loss_on)]
        return list(map(self._examples_of, encoded))

    def _examples_of(self, sequences: list[WeightedIds]) -> ExampleList:
        examples = [
            {"targets": ids, LOSS_MASK: as_mask(weights, self.float_weights)}
            for ids, weights in sequences
            if weights.any()
        ]
        return examples[0] if len(examples) == 1 else examples or None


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
        raise BadRecordError(
            "a message's weight isn't a whole number, and the loss mask is int32.", "Pass float_weights=True."
        )
    return mask


def check_template(tokenizer: Tokenizer, template: str | None, options: Any) -> None:
    check_options(options)
    for text in choose_texts(tokenizer._spec, template):
        compiled(text)


def template_key(tokenizer: Tokenizer, template: str | None, options: Any) -> dict[str, Any]:
    text, for_tools = (
        f"sha256:{hashlib.sha256(x.encode()).hexdigest()[:16]}" for x in choose_texts(tokenizer._spec, template)
    )
    key = {"template": text} | ({} if for_tools == text else {"template_for_tools": for_tools})
    key |= {"legacy": "true"} if tokenizer._spec.prefix_after_markers else {}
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
    other_roles: Sequence[str] = (),
) -> tuple[np.ndarray, np.ndarray]:
    """Encodes one conversation as one sequence, as `Chat` does. It runs no TensorFlow op.

    `template`, `template_options`, `loss_on` and `other_roles` are as for `Chat`. Text that the template leaves out
    gives a warning.

    Args:
        vocabulary: A vocabulary from `load`, or a `Tokenizer`.
        messages: A list of messages, or a whole record of any form that `Chat` reads.
        tools: The JSON schemas of the tools that the model may call.
        parse_special_tokens: By default, a special token that is spelled inside a message stays text, so that a message
            can't forge a turn. True makes all of them tokens, and a list makes only those tokens.
        add_generation_prompt: End with what the template writes before an answer, so that a model can generate one. The
            conversation then needn't hold an answer.

    Returns:
        Two NumPy arrays of one length, the int32 ids and the float32 loss weights.

    Raises:
        BadRecordError: The messages are malformed or hold no answer, or the template fails on them.
        DataError: There is no such template, or an option is wrong.

    Examples:
        >>> vocabulary = sv.tasks.DEMO_VOCABULARY
        >>> messages = [{"role": "user", "content": "When is low tide?"}, {"role": "assistant", "content": "At six."}]
        >>> ids, weights = sv.encode_chat(vocabulary, messages, template="chatml")
        >>> vocabulary.decode(ids[weights > 0], skip_special_tokens=True)
        'At six.'
    """
    is_record = isinstance(messages, Mapping) and "role" not in messages
    record = {**(messages if is_record else {"messages": messages}), **({} if tools is None else {"tools": tools})}
    read = layouts.messages_of(
        record, "messages", prompt_has_loss=loss_on == "all", needs_answer=not add_generation_prompt
    )
    conversation = layouts.with_setting(read, record, "tools", check_options(template_options), other_roles)
    tokenizer = vocabulary.as_tokenizer().parsing(parse_special_tokens)
    return encode_conversations(tokenizer, [conversation], template, loss_on, add_generation_prompt)[0]
