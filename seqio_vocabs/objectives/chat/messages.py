"""Conversations as they come, such as OpenAI's and ShareGPT's, in the one form that transformers gives templates."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.objectives.chat import switches
from seqio_vocabs.objectives.chat.parts import with_usual_parts
from seqio_vocabs.sources.records import wrong_type

Message = dict[str, Any]
Messages = list[Message]

ASSISTANT = "assistant"
REASONING = ("reasoning_content", "thinking", "reasoning")
ROLES = ("system", "developer", "user", ASSISTANT, "tool", "ipython", "observation", "function")
# Other names that data sets have for the two who talk.
_OTHER_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "chatbot", "ai"), ASSISTANT),
}
_SHAREGPT_ROLES = {
    **{role: role for role in ("system", "user", ASSISTANT)},
    **_OTHER_NAMES,
    "function_call": ASSISTANT,
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
}


class ParsedArguments(dict[str, Any]):
    """A call's arguments that came as JSON text, which some templates want back."""

    text: str


def from_json(value: Any) -> Any:
    """A CSV cell or a tensor holds a list as text. Other text stays as it is."""
    if isinstance(value, str | bytes) and value.lstrip()[:1] in ("[", "{", b"[", b"{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def read_messages(name: str, value: Any) -> Messages:
    messages = from_json(value)
    if isinstance(messages, Mapping) and messages and all(isinstance(column, list) for column in messages.values()):
        # TFDS and `datasets` give a list of objects as an object of lists.
        if len(set(map(len, messages.values()))) > 1:
            raise BadRecordError(
                f'the lists in "{name}" differ in length.', "Give each list one entry for every message."
            )
        messages = [dict(zip(messages, row, strict=True)) for row in zip(*messages.values(), strict=True)]
    if not isinstance(messages, list | tuple) or not messages:
        raise wrong_type(name, messages, "a list of messages")
    read = []
    for number, given in enumerate(messages, 1):
        if type(given) is dict and len(given) == 2 and type(given.get("content")) is str and given.get("role") in ROLES:
            read.append(dict(given))  # Most messages are so plain.
            continue
        what = f'message {number} of "{name}"'
        message = _with_role(given, what)
        if isinstance(message.get("content"), list) and isinstance(message.get("role"), str):
            read += [_read_message(one, what) for one in with_usual_parts(message)]
        else:
            read.append(_read_message(message, what))
    if any(message.get("function_call") for message in messages):
        # OpenAI's older form. Its call has become a tool's, and so must the result.
        return [message | {"role": "tool"} if message["role"] == "function" else message for message in read]
    return read


def read_turns(name: str, value: Any, role: str) -> Messages:
    """A prompt or an answer: one message, several, or a text, which stays text even if it spells JSON."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    is_one = isinstance(value, Mapping) and isinstance(value.get("role") or value.get("from"), str)
    return read_messages(name, [value] if is_one else value)


def _with_role(given: Any, what: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    if "role" not in message and "from" in message:
        return _from_sharegpt(message, what)
    if isinstance(role := message.get("role"), str):
        name = role.strip().lower()
        message["role"] = name if name in ROLES else _OTHER_NAMES.get(name, role)
    return message


def _read_message(message: Message, what: str) -> Message:
    if "function_call" in message and not message.get("tool_calls"):
        call = from_json(message["function_call"])
        if isinstance(call, Mapping):
            message["tool_calls"] = [{"type": "function", "function": call}]
            del message["function_call"]
    role = message.get("role")
    reasoning = max((message[key] for key in REASONING if key in message), key=bool, default=None)
    is_result = role not in ("user", "system", ASSISTANT) and "content" in message
    has_body = is_result or isinstance(message.get("content"), str | list) or message.get("tool_calls") or reasoning
    if not isinstance(role, str) or not has_body:
        raise BadRecordError(f'{what} lacks its "role" or its "content".', "Give it both.")
    if "tool_calls" in message:
        calls = from_json(message["tool_calls"]) or []
        if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
            raise BadRecordError(f'the "tool_calls" of {what} aren\'t a list of objects.', "Fix the record.")
        message["tool_calls"] = [_with_function(call, lambda f: _with_parsed_arguments(f, what)) for call in calls]
        # Templates that ask only whether the key is there would take an empty list for a call.
        if not calls:
            del message["tool_calls"]
    if not switches.KEYS.isdisjoint(message):
        message = switches.with_one_weight(message, what)
    # Templates differ in the name that they read.
    return message if reasoning is None else _with_reasoning(message, reasoning)


def _with_reasoning(message: Message, reasoning: Any) -> Message:
    return {**message, "thinking": message.get("thinking") or reasoning, "reasoning_content": reasoning}


def _from_sharegpt(turn: Message, what: str) -> Message:
    speaker, text = turn.pop("from"), turn.pop("value", None)
    if (role := _SHAREGPT_ROLES.get(str(speaker).lower())) is None:
        raise BadRecordError(f"{what} is from {speaker!r:.40}.", f"Change that to one of {', '.join(_SHAREGPT_ROLES)}.")
    is_call = str(speaker).lower() == "function_call"
    if text is None or ("tool_calls" if is_call else "content") in turn:
        return {"role": role, **turn, **({} if text in (None, turn.get("content")) else {"value": text})}
    if not is_call:
        return {"role": role, "content": text, **turn}
    calls = from_json(text)
    calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": role, "tool_calls": calls, **turn}


def function_of(call: Mapping[str, Any]) -> Any:
    return call.get("function", call)


def _with_function(call: Mapping[str, Any], change: Callable[[Any], Any]) -> Any:
    return {**call, "function": change(call["function"])} if "function" in call else change(call)


def with_functions(message: Message, change: Callable[[Any], Any]) -> Message:
    calls = [_with_function(call, change) for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    return with_functions(message, lambda function: {**function, "arguments": change(function.get("arguments", {}))})


def _with_parsed_arguments(function: Any, what: str) -> Any:
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRecordError(f'a call in {what} has no "name".', "Fix the record.")
    # Parquet can't store an object without keys, and gives null for it.
    if not isinstance(text := function.get("arguments"), str):
        return {**function, "arguments": {}} if text is None else function
    parsed = from_json(text.strip() or "{}")
    if not isinstance(parsed, dict):  # Such as the code for an interpreter.
        return function
    arguments = ParsedArguments(parsed)
    arguments.text = text
    return {**function, "arguments": arguments}


def calls_in(messages: Messages) -> Iterator[Any]:
    return (function_of(call) for message in messages for call in message.get("tool_calls", ()))


def read_tools(value: Any) -> Any:
    """An empty list stays one, since Llama 3's templates tell it from None."""
    tools = from_json(value)
    return list(map(from_json, tools)) if isinstance(tools, list | tuple) else None if tools == "" else tools


def are_schemas(tools: Any) -> bool:
    return isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Changes every string inside, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        mapped = {change(key) if isinstance(key, str) else key: map_texts(item, change) for key, item in value.items()}
        if isinstance(value, ParsedArguments):
            mapped = ParsedArguments(mapped)
            mapped.text = change(value.text)
        return mapped
    return [map_texts(item, change) for item in value] if isinstance(value, list | tuple) else value
