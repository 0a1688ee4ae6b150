"""Takes the fields that a Task needs out of a record, and says what is wrong with one that doesn't fit."""

import base64
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from seqio_vocabs.core.errors import BadRecordError

# "value" is a string or a number, and "texts" a list of strings. "any" is anything, and "optional" may be missing too.
FieldKind = Literal["text", "value", "texts", "any", "optional"]
Fields = Mapping[str, FieldKind]

MISSING: Any = object()
_STEP = re.compile(r"\.([^.\[\]]+)|\[(-?\d+)\]")
# Stands for bytes in JSON. No key of a real record begins with NUL.
_BYTES = "\0bytes"


def look_up(record: Any, path: str) -> Any:
    """The value at a path such as `answers.text[0]`, or MISSING. A key that is spelled exactly so wins."""
    if path in record:
        return record[path]
    first = top_field(path)
    value, rest = record.get(first, MISSING), path[len(first) :]
    while rest and value is not MISSING:
        if isinstance(value, Mapping) and rest[1:] in value:
            return value[rest[1:]]
        if not (step := _STEP.match(rest)):
            return MISSING
        if step[1]:
            value = value.get(step[1], MISSING) if isinstance(value, Mapping) else MISSING
        else:
            index = int(step[2])
            is_there = isinstance(value, list | tuple | np.ndarray) and -len(value) <= index < len(value)
            value = value[index] if is_there else MISSING
        rest = rest[step.end() :]
    return value


def top_field(path: str) -> str:
    return re.split(r"[.\[]", path, maxsplit=1)[0]


def listed(names: Iterable[Any]) -> str:
    return ", ".join(json.dumps(str(name)[:40], ensure_ascii=False) for name in list(names)[:8]) or "none"


def no_field(name: str, kind: FieldKind, present: Iterable[str]) -> BadRecordError:
    present = list(map(str, present))
    cause = f'no field "{name}" (it has {listed(present)})'
    if alike := [other for other in present if other.strip().lower() == name.lower()]:
        return BadRecordError(f"{cause}, and case matters.", f'Rename it, or name "{alike[0]}" instead.')
    if not present:
        return BadRecordError(f"{cause}.", "Remove the record.")
    if top_field(name) in present:
        return BadRecordError(
            f'"{top_field(name)}" holds nothing at {name}.', "Check the field's path, or fix the record."
        )
    first = present[0][:40]
    if kind not in ("any", "optional") and "messages" in present:
        hint, options = 'For conversations, pass objective="chat".', {"objective": "chat"}
    elif kind in ("value", "texts"):
        options = {"inputs": f"{{{first}}}"}
        hint = f"Name them in the templates, as in inputs={json.dumps(options['inputs'])}."
        hint += " To infer on records without targets, pass TextToText(targets_optional=True)."
    elif kind == "text" and {"inputs", "targets"} <= set(present):
        hint, options = 'For these, pass objective="text_to_text".', {"objective": "text_to_text"}
    else:
        hint, options = f"Name one of them, as in field={json.dumps(first)}.", {"field": first}
    return BadRecordError(f"{cause}.", hint, options)


def wrong_type(name: str, value: Any, wanted: str) -> BadRecordError:
    is_empty = isinstance(value, list) and not value
    article = "an empty" if is_empty else "an" if type(value) is int else "a"
    found = "null" if value is None else f"{article} {type(value).__name__}"
    return BadRecordError(f'field "{name}" is {found}, not {wanted}.', "Fix the record, or name another field.")


def to_column(name: str, value: Any, kind: FieldKind, max_bytes: int) -> Any:
    """A field's value as UTF-8, as a list of such, or as JSON."""
    if kind in ("any", "optional"):
        if value is MISSING or (value is None and kind == "optional"):
            return b""
        return _utf8(name, json.dumps(value, ensure_ascii=False, default=_as_json))
    if kind == "texts":
        if not isinstance(value, list | tuple | np.ndarray):
            raise wrong_type(name, value, "a list of strings")
        return [to_column(name, item, "text", max_bytes) for item in value]
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    elif kind == "value" and isinstance(value, int | float | np.number):
        if isinstance(value, float | np.floating) and not math.isfinite(value):
            raise BadRecordError(
                f'field "{name}" is {json.dumps(float(value))}, not a value.',
                "Give the field a value, or remove the record.",
            )
        value = json.dumps(value, default=_as_json)
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        raise BadRecordError(
            f'field "{name}" is a conversation, not a string.', 'Pass objective="chat".', {"objective": "chat"}
        )
    if not isinstance(value, str):
        raise wrong_type(name, value, "a string")
    if len(data := _utf8(name, value)) > max_bytes:
        raise BadRecordError(
            f'field "{name}" has {len(data):,} bytes, over the limit of {max_bytes:,}.',
            "Split it, or raise max_document_bytes.",
        )
    return data


def from_column(value: Any, kind: FieldKind) -> Any:
    """The inverse of `to_column`, with None for an optional field that is missing."""
    if kind in ("any", "optional"):
        return json.loads(value, object_hook=_from_json if b"\\u0000bytes" in value else None) if value else None
    return [from_column(item, "text") for item in value] if kind == "texts" else value.decode(errors="replace")


def text_or_bytes(data: bytes) -> str | bytes:
    """TensorFlow's formats don't tell text from bytes, such as an image's."""
    try:
        return data.decode()
    except UnicodeError:
        return data


def _utf8(name: str, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        point = ord(text[error.start])
    # Files are decoded so that a bad byte becomes one of these, and only its own record is refused.
    if 0xDC80 <= point <= 0xDCFF:
        raise BadRecordError("not valid UTF-8.", "Save the file as UTF-8.")
    raise BadRecordError(
        f'field "{name}" holds \\u{point:04x}, half of a surrogate pair, as a text that was cut inside an emoji does.',
        "Remove that character.",
    )


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _from_json(value: dict[str, Any]) -> Any:
    return base64.b64decode(value[_BYTES]) if _BYTES in value else value
