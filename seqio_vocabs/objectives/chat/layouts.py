"""Finds the conversation in a record. `Chat`, `Preference` and `Prompts` all read their records here."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.objectives.chat.messages import (
    ASSISTANT,
    Messages,
    are_schemas,
    from_json,
    read_messages,
    read_tools,
    read_turns,
)
from seqio_vocabs.sources.records import Fields, no_field, wrong_type

RECORD_OPTIONS = "chat_template_kwargs"
# ShareGPT's, with its system prompt; a prompt with its completion; and the tools in OpenAI's older form.
_OTHER_FIELDS = ("conversations", "system", "prompt", "completion", "functions")

Record = Mapping[str, Any]


class Conversation(NamedTuple):
    messages: Messages
    tools: list[Any] | None
    options: Mapping[str, Any]


def fields_of(field: str, tools_field: str | None) -> Fields:
    """Stored cache keys hold this, so it must not change."""
    names = field, *_OTHER_FIELDS * (field == "messages"), tools_field, RECORD_OPTIONS
    return {name: "optional" for name in names if name}


def messages_of(record: Record, field: str, *, prompt_has_loss: bool = False, needs_answer: bool = True) -> Messages:
    given = {name: value for name, value in record.items() if value is not None}
    if field in given:
        messages = read_messages(field, given[field])
        if given.get("system") and messages[0]["role"] != "system":
            warnings.warn('The field "system" beside "messages" is left out. Make it a message.', stacklevel=1)
        return messages
    if "conversations" in given:
        messages = read_messages("conversations", given["conversations"])
    elif "prompt" in given and ("completion" in given or not needs_answer):
        prompt = read_turns("prompt", given["prompt"], "user")
        messages = prompt if prompt_has_loss else without_loss(prompt)
        messages += read_turns("completion", given["completion"], ASSISTANT) if "completion" in given else []
    else:
        cause = no_field(field, "any", given).cause.partition(" (")[0]
        raise BadRecordError(f"{cause}.", 'Give it that, "conversations", or "prompt" and "completion".')
    if given.get("system") and messages[0]["role"] != "system":
        messages.insert(0, *read_turns("system", given["system"], "system")[:1])
    return messages


def without_loss(prompt: Messages) -> Messages:
    return [message | {"weight": 0} if message["role"] == ASSISTANT else message for message in prompt]


def with_setting(messages: Messages, record: Record, tools_field: str | None, options: Any) -> Conversation:
    """Adds the record's tools and its options for the template."""
    own = from_json(record.get(RECORD_OPTIONS)) or {}
    if not isinstance(own, Mapping):
        raise wrong_type(RECORD_OPTIONS, own, "an object")
    tools = read_tools(record.get(tools_field)) if tools_field else None
    if tools_field and not tools and (functions := read_tools(record.get("functions"))):
        tools = [{"type": "function", "function": one} for one in functions] if are_schemas(functions) else functions
    return Conversation(messages, tools, {**(options or {}), **own})
