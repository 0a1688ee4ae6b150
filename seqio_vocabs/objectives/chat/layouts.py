"""Finds the conversation in a record. `Chat`, `Preference` and `Prompts` all read their records here."""

from collections.abc import Collection, Mapping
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
from seqio_vocabs.sources import remarks
from seqio_vocabs.sources.records import Fields, no_field, wrong_type

RECORD_OPTIONS = "chat_template_kwargs"
# ShareGPT's, with its system prompt; a prompt with its completion; and the tools in OpenAI's older form.
_OTHER_FIELDS = ("conversations", "system", "prompt", "completion", "functions")
_ALPACA = ("instruction", "input", "output", "history")
# Where pairs have their prompt, if not in "prompt": as messages, and as a text.
_PROMPTS_OF_PAIRS = ("conversations", "messages"), ("instruction", "question", "input")

ChatRecord = Mapping[str, Any]


class Conversation(NamedTuple):
    messages: Messages
    tools: list[Any] | None
    options: Mapping[str, Any]
    # The names of the options that the user gave, and not the record. A marker in those is a token.
    users_options: Collection[str] = ()
    # The roles that the user has named, beside the usual ones and those that the template names.
    other_roles: Collection[str] = ()


def fields_of(field: str, tools_field: str | None) -> Fields:
    """Stored cache keys hold this, so it must not change."""
    names = field, *(_OTHER_FIELDS if field == "messages" else ()), tools_field, RECORD_OPTIONS
    return {name: "optional" for name in names if name}


def later_fields_of(field: str) -> tuple[str, ...]:
    return _ALPACA if field == "messages" else ("system", "functions")


def later_fields_of_pairs(prompt: str | None) -> tuple[str, ...]:
    others = [name for names in _PROMPTS_OF_PAIRS for name in names]
    return "system", "functions", *([*others, "history"] if prompt == "prompt" else [])


def messages_of(
    record: ChatRecord, field: str, *, prompt_has_loss: bool = False, needs_answer: bool = True
) -> Messages:
    given = {name: value for name, value in record.items() if value is not None}
    if field in given:
        messages = read_messages(field, given[field])
    elif "conversations" in given:
        messages = read_messages("conversations", given["conversations"])
    elif "prompt" in given and ("completion" in given or not needs_answer):
        prompt = read_turns("prompt", given["prompt"], "user")
        messages = (prompt if prompt_has_loss else without_loss(prompt)) + _answer(given, "completion")
    elif "instruction" in given and ("output" in given or not needs_answer):
        messages = _question(given, "instruction") + _answer(given, "output")
    else:
        cause = no_field(field, "any", given).cause.partition(" (")[0]
        hint = (
            'Give the record that field, or "conversations", or "prompt" and "completion", or "instruction" and '
            '"output".'
        )
        raise BadRecordError(f"{cause}.", hint)
    return with_system(messages, record)


def _answer(given: ChatRecord, name: str) -> Messages:
    return read_turns(name, given[name], ASSISTANT) if name in given else []


def _question(record: ChatRecord, name: str) -> Messages:
    """Alpaca's layout: any "history" of questions and answers, and then the question with its "input"."""
    texts = {key: record[key] for key in (name, "input") if record.get(key) not in (None, "")}
    for key, text in texts.items():
        if not isinstance(text, str):
            raise wrong_type(key, text, "a string")
    history = from_json(record.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise wrong_type("history", history, "a list of [question, answer]")
    turns = [
        {"role": role, "content": x} for pair in history for role, x in zip(("user", ASSISTANT), pair, strict=True)
    ]
    return read_messages("history", [*turns, {"role": "user", "content": "\n\n".join(texts.values())}])


def other_prompt_of_pair(record: ChatRecord) -> Messages | str | None:
    """The prompt of a pair that has no field "prompt", and whose sides are only answers."""
    for name in _PROMPTS_OF_PAIRS[0]:
        if record.get(name) and (messages := read_messages(name, record[name]))[-1]["role"] != ASSISTANT:
            return messages
    for name in _PROMPTS_OF_PAIRS[1]:
        if isinstance(value := record.get(name), list):
            return read_messages(name, value)
        if value:
            *history, question = _question(record, name)
            return [*history, question] if history else question["content"]
    return None


def with_system(messages: Messages, record: ChatRecord) -> Messages:
    """Begins the conversation with the record's field "system", unless it has a system prompt of its own."""
    if not (given := record.get("system")):
        return messages
    first = given[0] if isinstance(given, list) else given
    if not isinstance(first, str | Mapping):
        cause = 'the field "system" isn\'t text, and is left out.'
        hint = "Make it text, or take it out with preprocess."
    else:
        are_parts = isinstance(given, list) and not (isinstance(first, Mapping) and {"role", "from"} & first.keys())
        system = read_turns("system", {"role": "system", "content": given} if are_parts else given, "system")
        if messages[0]["role"] != "system":
            return system + messages
        if [message.get("content") for message in system] == [m.get("content") for m in messages[: len(system)]]:
            return messages
        cause = 'the field "system" is left out, since the conversation has another system prompt.'
        hint = "Keep one of them, or join them with preprocess."
    remarks.add(remarks.Remark("left_out_system_prompts", cause, hint, str(given), ("system",)))
    return messages


def without_loss(prompt: Messages) -> Messages:
    return [message | {"weight": 0} if message["role"] == ASSISTANT else message for message in prompt]


def with_setting(
    messages: Messages, record: ChatRecord, tools_field: str | None, options: Any, other_roles: Collection[str] = ()
) -> Conversation:
    """Adds the record's tools and its options for the template."""
    of_record = from_json(record.get(RECORD_OPTIONS)) or {}
    if not isinstance(of_record, Mapping):
        raise wrong_type(RECORD_OPTIONS, of_record, "an object")
    tools = read_tools(record.get(tools_field)) if tools_field else None
    functions: Any = read_tools(record.get("functions")) if tools_field else None
    functions = [{"type": "function", "function": one} for one in functions] if are_schemas(functions) else functions
    if functions and not tools:
        tools = functions
    elif functions and functions != tools:
        cause = f'the field "functions" is left out, since the record has "{tools_field}" too.'
        remarks.add(remarks.Remark("left_out_tools", cause, "Keep one of them.", path=("functions",)))
    roles = [other_roles] if isinstance(other_roles, str) else other_roles
    return Conversation(
        messages, tools, {**(options or {}), **of_record}, (options or {}).keys() - of_record.keys(), roles
    )
