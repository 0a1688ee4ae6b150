"""Keeps a message from forging the template's markers.

A marker that a message spells is disguised while the template runs. Those that are left are the template's own, and
only they become tokens: see tokenizer/markers.py.
"""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import Any

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.core.spec import Spec
from seqio_vocabs.objectives.chat import notes
from seqio_vocabs.objectives.chat.messages import ASSISTANT, ROLES, Message, Messages, map_texts
from seqio_vocabs.objectives.chat.template import Setting, Template
from seqio_vocabs.objectives.chat.turns import Texts, TurnFinder
from seqio_vocabs.tokenizer.markers import alias, any_of, matched_tokens, renamed_engine

# How markers are spelled. Those that the tokenizer has no token for still show where a turn ends.
_TAG = r"<[^<>\s\"']{1,60}>|\[/?[A-Z_]{2,40}\]"


def _probes(template: Template) -> Iterator[tuple[Messages, Setting, str]]:
    """Conversations that make a template write its markers, with their texts. It may refuse any of them."""
    system, question, answer = ({"role": role, "content": "x"} for role in ("system", "user", ASSISTANT))
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": {"a": "x"}}}
    result = {"role": "tool", "name": "tide", "tool_call_id": "abcdefghi", "content": "x"}
    tool = {"name": "tide", "description": "x", "parameters": {"type": "object", "properties": {}}}
    thought = answer | {"reasoning_content": "x", "thinking": "x"}
    probes: list[tuple[Any, Any]] = [
        ([question, answer, question, answer], None),
        ([system, question, thought], None),
        (
            [question, {"role": ASSISTANT, "tool_calls": [call]}, result, answer],
            [{"type": "function", "function": tool}],
        ),
    ]
    for messages, tools in probes:
        with contextlib.suppress(BadRecordError):
            setting = Setting(tools, {})
            taken, _ = template.take(messages, setting)
            yield taken, setting, template.render(taken, setting)


class Markers:
    def __init__(self, spec: Spec, template: Template) -> None:
        probes = list(_probes(template))
        written = "\0".join([template.program.literals, *template.tokens.values(), *(text for *_, text in probes)])
        # A word or a run of spaces isn't a marker, though a tokenizer may have it as an added token.
        tokens = [
            token
            for token in matched_tokens(spec).values()
            if token.special
            or (token.content in written and re.search(r"[^\w\s▁]", token.content) and len(token.content) > 2)
        ]
        self.ids = {token.content: token.id for token in tokens}
        self.any = re.compile(f"({any_of(self.ids)})")
        self.tags = re.compile(f"{any_of(name for name in self.ids if name in written)}|{_TAG}")
        self.in_answers = re.compile(f"({any_of(self._written_in_answers(template, probes))})")
        self.beginnings = {name[:end] for name in self.ids for end in range(1, len(name))}
        self.first_letters = re.compile(any_of({name[0] for name in self.ids}))
        self.longest = max(map(len, self.ids), default=0)
        self.engine = renamed_engine(spec, tuple(tokens))

    def _written_in_answers(self, template: Template, probes: list[Any]) -> set[str]:
        """The markers that a model writes inside its own answer, such as `<think>`, and that frame no message."""
        inside, outside = set(), set()
        for messages, setting, text in probes:
            try:
                spans = TurnFinder(template, self.tags).find(
                    messages, setting, text, Texts(template, messages, setting, text)
                )
            except BadRecordError:
                outside.update(self.any.findall(text))
                continue
            # The description of tools shows how to call one, before the first turn.
            done = spans[0].start if setting.tools else 0
            for start, end, _ in spans:
                *within, stop = self.any.findall(text, start, end) or [""]
                inside.update(within)
                outside.update(self.any.findall(text, done, start), [stop])
                done = end
        # These are the model's own, also where the generation prompt opens the reasoning for it.
        return (inside - outside) | {name for name in self.ids if "think" in name.lower()}

    def split(self, text: str) -> list[str]:
        """Splits a rendered text into a list that alternates between text and the template's own markers."""
        parts = self.any.split(text)
        if notes.SECRET not in text:
            return parts
        joined = parts[:1]
        for before, marker, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            earlier, later = (notes.note(kind, self.ids[marker]) for kind in (notes.BEFORE_MARKER, notes.AFTER_MARKER))
            if before.endswith(earlier) or after.startswith(later):
                joined[-1] += marker + after
            else:
                joined += marker, after
        return joined

    def alias(self, marker: str) -> str:
        return alias(self.ids[marker])


@dataclasses.dataclass
class Disguise:
    """Hides the markers that one conversation spells.

    Attributes:
        kept: The markers that are to become tokens all the same.
        is_legible: Leave each marker whole, with a note beside it, for a template that looks for it in a message.
        spelled: The markers that have been hidden.
    """

    markers: Markers
    kept: Collection[str]
    is_legible: bool = False
    spelled: dict[str, None] = dataclasses.field(default_factory=dict)

    def message(self, message: Message) -> Message:
        is_plain = len(message) == 2 and message["role"] in ROLES and type(message.get("content")) is str
        if is_plain and not self.markers.first_letters.search(f"role content {message['role']} {message['content']}"):
            return message
        if message["role"] == ASSISTANT:
            return map_texts(message, self._answer)
        disguised = map_texts(message, self.text)
        # Some templates make a marker of the role.
        if (role := message["role"]) not in ROLES and role and f"<|{role}|>" in self.markers.ids:
            disguised["role"] = notes.note(notes.CHARACTER, ord(role[0])) + role[1:]
        return disguised

    def _answer(self, text: str) -> str:
        if not self.markers.first_letters.search(text):
            return text
        parts = self.markers.in_answers.split(text)
        return "".join(part if index % 2 else self.text(part) for index, part in enumerate(parts))

    def text(self, text: str) -> str:
        """A note stands for the first letter of each marker, and of one that the next text could complete."""
        markers = self.markers
        if not markers.first_letters.search(text):
            return text
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        made: list[str] = []
        done = 0
        for at in (found.start() for found in markers.first_letters.finditer(text)):
            marker = found[0] if (found := markers.any.match(text, at)) else ""
            if at < done or not (marker or (end - at < markers.longest and text[at:end] in markers.beginnings)):
                continue
            hidden, size = notes.note(notes.CHARACTER, ord(text[at])), 1
            if marker in self.kept:
                hidden, size = marker, len(marker)
            elif marker:
                self.spelled[marker] = None
                if self.is_legible:
                    note = notes.note(notes.AFTER_MARKER if at == start else notes.BEFORE_MARKER, markers.ids[marker])
                    hidden, size = marker + note if at == start else note + marker, len(marker)
            made += text[done:at], hidden
            done = at + size
        return "".join([*made, text[done:]])
