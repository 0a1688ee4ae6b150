"""Takes the fields that a Task needs out of a record, and says what is wrong with one that doesn't fit."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal

# "value" is a string or a number, "texts" a list of strings, and "messages" a conversation, passed on as JSON.
Kind = Literal["text", "value", "texts", "messages"]
Fields = Mapping[str, Kind]


class BadRecord(Exception):  # noqa: N818
    """Says what is wrong and the mend. Whoever catches it adds the place."""


def no_field(name: str, kind: Kind, present: Iterable[str]) -> str:
    present = list(present)
    alike = [other for other in present if other.strip().lower() == name.lower()]
    listed = _listed(present)
    if alike:
        return f'no field "{name}" (it has {listed}), and case matters. Rename it, or name "{alike[0]}" instead.'
    if not present:
        mend = "Remove the record."
    elif kind != "messages" and "messages" in present:
        mend = 'For conversations, pass objective="chat".'
    elif kind in ("value", "texts"):
        mend = f"Name them in the templates, as in inputs={json.dumps('{' + present[0][:40] + '}')}."
    elif kind == "text" and {"inputs", "targets"} <= set(present):
        mend = 'For these, pass objective="text_to_text".'
    else:
        mend = f"Name one of them, as in field={json.dumps(present[0][:40])}."
    return f'no field "{name}" (it has {listed}). {mend}'


def extract(record: Any, fields: Fields) -> list[Any]:
    """The value of each field, as UTF-8 or as a list of such."""
    if not isinstance(record, dict):
        raise BadRecord(f"a {type(record).__name__}, not an object with fields. Write one JSON object on each line.")
    try:
        return [_convert(name, record[name], kind) for name, kind in fields.items()]
    except KeyError as missing:
        raise BadRecord(no_field(missing.args[0], fields[missing.args[0]], record)) from None
    except UnicodeError:
        raise BadRecord("not valid UTF-8. Save the file as UTF-8.") from None


def _convert(name: str, value: Any, kind: Kind) -> Any:
    if kind == "messages":
        return json.dumps(conversation(name, value), ensure_ascii=False, default=str).encode()
    if kind == "texts":
        if not isinstance(value, list):
            raise _wrong_type(name, value, "a list of strings")
        return [_convert(name, item, "text") for item in value]
    if isinstance(value, bytes):
        value = value.decode()
    elif kind == "value" and isinstance(value, int | float):
        value = json.dumps(value)
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        raise BadRecord(f'field "{name}" is a conversation, not a string. Pass objective="chat".')
    if not isinstance(value, str):
        raise _wrong_type(name, value, "a string")
    return value.encode()


def conversation(name: str, value: Any) -> list[dict[str, Any]]:
    """The messages of a list, or of its JSON."""
    try:
        messages = json.loads(value) if isinstance(value, str | bytes) else value
    except (ValueError, RecursionError):
        messages = value
    if not isinstance(messages, list) or not messages:
        raise _wrong_type(name, messages, "a list of messages")
    for number, message in enumerate(messages, 1):
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not has_role or not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            raise BadRecord(f'message {number} of "{name}" lacks its "role" or its "content". Give it both.')
    if "assistant" not in (roles := dict.fromkeys(message["role"] for message in messages)):
        raise BadRecord(
            f'"{name}" has no message with the role "assistant" (it has {_listed(roles)}), so nothing would get '
            "loss. Give the model's turns that role."
        )
    return messages


def _listed(names: Iterable[str]) -> str:
    return ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in list(names)[:8]) or "none"


def _wrong_type(name: str, value: Any, wanted: str) -> BadRecord:
    found = "null" if value is None else f"{'an empty' if value == [] else 'a'} {type(value).__name__}"
    return BadRecord(f'field "{name}" is {found}, not {wanted}. Mend the record, or name another field.')
