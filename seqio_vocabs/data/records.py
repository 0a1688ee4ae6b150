"""Takes the fields that a Task needs out of a record, and says what is wrong with one that doesn't fit."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal

# "value" is a string or a number, "texts" a list of strings, and "messages" a conversation, passed on as JSON.
Kind = Literal["text", "value", "texts", "messages"]
Fields = Mapping[str, Kind]


class BadRecord(Exception):  # noqa: N818
    """Says what is wrong and the mend. Whoever catches it adds the place."""


def no_field(name: str, present: Iterable[str]) -> str:
    present = list(present)
    alike = [other for other in present if other.strip().lower() == name.lower()]
    listed = ", ".join(json.dumps(other[:40], ensure_ascii=False) for other in present[:8]) or "none"
    if alike:
        return f'no field "{name}" (it has {listed}), and case matters. Rename it, or name "{alike[0]}" instead.'
    mend = f"Name one of them, as in field={json.dumps(present[0][:40])}." if present else "Remove the record."
    return f'no field "{name}" (it has {listed}). {mend}'


def extract(record: Any, fields: Fields) -> list[Any]:
    """The value of each field, as UTF-8 or as a list of such."""
    if not isinstance(record, dict):
        raise BadRecord(f"a {type(record).__name__}, not an object with fields. Write one JSON object on each line.")
    try:
        return [_convert(name, record[name], kind) for name, kind in fields.items()]
    except KeyError as missing:
        raise BadRecord(no_field(missing.args[0], record)) from None
    except UnicodeError:
        raise BadRecord("not valid UTF-8. Save the file as UTF-8.") from None


def _convert(name: str, value: Any, kind: Kind) -> Any:
    if kind == "messages":
        return _messages(name, value)
    if kind == "texts":
        if not isinstance(value, list):
            raise _wrong_type(name, value, "a list of strings")
        return [_convert(name, item, "text") for item in value]
    if isinstance(value, bytes):
        value = value.decode()
    elif kind == "value" and isinstance(value, int | float):
        value = json.dumps(value)
    if not isinstance(value, str):
        raise _wrong_type(name, value, "a string")
    return value.encode()


def _messages(name: str, value: Any) -> bytes:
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
    return json.dumps(messages, ensure_ascii=False, default=str).encode()


def _wrong_type(name: str, value: Any, wanted: str) -> BadRecord:
    found = "null" if value is None else f"{'an empty' if value == [] else 'a'} {type(value).__name__}"
    return BadRecord(f'field "{name}" is {found}, not {wanted}. Mend the record, or name another field.')
