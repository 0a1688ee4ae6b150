"""A message whose content is a list of parts, in the ways that APIs and datasets write those."""

from collections.abc import Iterator, Mapping
from typing import Any

_TEXT_TYPES = ("text", "input_text", "output_text")
_TEXT_KEYS = ("text", "value", "content")
_REASONING_TYPES = ("thinking", "reasoning")
_MEDIA = ("image", "video", "audio")


def _type_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def is_reasoning(part: Any) -> bool:
    return _type_of(part) in _REASONING_TYPES


def is_media(part: Any) -> bool:
    """A template writes a placeholder for such a part, and not its address."""
    names = [_type_of(part)] if _type_of(part) else part if isinstance(part, Mapping) else ()
    return any(word in str(name) for name in names for word in _MEDIA)


def _as_text_part(part: Any, is_result: bool) -> Any:
    """A tool's result may be any JSON, so there only a part that names its type is taken for text."""
    if isinstance(part, str) and not is_result:
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping) or not (_type_of(part) in _TEXT_TYPES or (not is_result and not _type_of(part))):
        return part
    key = next((key for key in _TEXT_KEYS if isinstance(part.get(key), str)), None)
    if key is None:
        return part
    return {("text" if name == key else name): x for name, x in part.items() if x is not None} | {"type": "text"}


def with_usual_parts(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Text parts get OpenAI's form. Anthropic's `tool_use` becomes a call, and its `tool_result` a message."""
    parts: list[Any] = []
    calls, has_results = [], False
    for part in message["content"]:
        if _type_of(part) == "tool_use" and message["role"] == "assistant" and "tool_calls" not in message:
            function = {"name": part.get("name"), "arguments": part.get("input")}
            rest = {key: value for key, value in part.items() if key not in ("name", "input")}
            calls.append(rest | {"type": "function", "function": function})
        elif _type_of(part) == "tool_result" and message["role"] == "user":
            if parts:
                yield message | {"content": parts}
            parts, has_results = [], True
            rest = {"tool_call_id" if key == "tool_use_id" else key: x for key, x in part.items() if key != "type"}
            result = message | rest | {"role": "tool", "content": part.get("content") or ""}
            yield from with_usual_parts(result) if isinstance(result["content"], list) else [result]
        else:
            parts.append(_as_text_part(part, message["role"] not in ("system", "developer", "user", "assistant")))
    if calls:
        yield message | {"content": parts or "", "tool_calls": calls}
    elif parts or not has_results:
        yield message | {"content": parts}


def joined(message: dict[str, Any]) -> dict[str, Any]:
    """With one text for its content, if its parts are all text and reasoning."""
    if not isinstance(parts := message.get("content"), list):
        return message
    texts: list[str] = []
    thoughts: list[str] = []
    others = []
    for part in parts:
        is_thought = is_reasoning(part) and message["role"] == "assistant" and not message.get("reasoning_content")
        keys = ("thinking", "reasoning", "text") if is_thought else () if is_reasoning(part) else ("text",)
        key = next((key for key in keys if isinstance(part, Mapping) and isinstance(part.get(key), str)), None)
        if key is None:
            return message
        (thoughts if is_thought else texts).append(part[key])
        others.append({name: value for name, value in part.items() if name not in (key, "type")})
    result = message | {"content": "".join(texts)}
    result |= dict.fromkeys(("reasoning_content", "thinking"), "".join(thoughts)) if thoughts else {}
    # No template prints these. They stay with the message so that they are counted as left out.
    return result | ({"rest_of_parts": others} if any(others) else {})
