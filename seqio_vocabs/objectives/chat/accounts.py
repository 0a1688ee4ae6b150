"""Finds the strings of a conversation that its template doesn't print.

The conversation is rendered once more, with a note at both ends of each string. A string whose notes don't come out
was left out. Templates cut a text at tags such as `</think>`, so each piece between those has notes of its own.

Conversations of one outline lose the same pieces, so that is remembered, and used where the text agrees with it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.objectives.chat import notes
from seqio_vocabs.objectives.chat.messages import ASSISTANT, REASONING, Messages, calls_in
from seqio_vocabs.objectives.chat.parts import is_media, is_reasoning
from seqio_vocabs.objectives.chat.template import Setting, Template
from seqio_vocabs.sources import remarks
from seqio_vocabs.tokenizer.markers import any_of

# A message's index or "tools", and the keys and indices from there.
ValuePath = tuple[Any, ...]

_REMEMBERED_OUTLINES = 4096
_TOOLS = "tools"
_as_json = json.JSONEncoder(ensure_ascii=False).encode
# These keys describe a conversation's structure, or tie a result to its call. They aren't part of what was said.
_STRUCTURE = frozenset(("role", "tool_call_id"))
_OTHER_NAMES_OF_REASONING = REASONING[1:]
_OTHER_TEMPLATE = "Pass a template that prints them, or take them out with preprocess."
_WORDS: dict[remarks.RemarkKind, tuple[str, str]] = {
    "left_out_content": (
        "the chat template leaves out a part of a message's content, so the model won't see it.",
        "Make it plain text with preprocess, or pass a template that prints it.",
    ),
    "left_out_reasoning": (
        "the chat template leaves out the reasoning of an answer, so the model won't learn it.",
        "Pass a template that prints it, such as TRL's training template for the model.",
    ),
    "left_out_system_prompts": (
        "the chat template leaves out system messages, or a part of one, so the model won't see them.",
        "Put the text into the first user's message with preprocess, or pass a template that prints it.",
    ),
    "left_out_calls": (
        "the chat template leaves out tool calls, or a part of one, so the model won't learn them.",
        _OTHER_TEMPLATE,
    ),
    "left_out_results": (
        "the chat template leaves out tool messages, or a part of one, so the model won't see them.",
        _OTHER_TEMPLATE,
    ),
    "left_out_tools": (
        "the chat template leaves out the tools, or a part of their schemas, so the model won't see them.",
        "Pass a template that prints them, or tools_field=None.",
    ),
}


class Passage(NamedTuple):
    path: ValuePath
    # Where it begins in the string at that path.
    start: int
    text: str
    # The tag that follows it there, if any.
    before: str = ""


class _Outcome(NamedTuple):
    """Pieces by their numbers."""

    # In the order of the text.
    printed: list[int]
    lost: list[int]
    # The template looks at these, as at a tool's name, so a note changes what it prints. They are searched for.
    searched: list[int]

    def fits(self, pieces: list[Passage], text: str) -> bool:
        """Whether it holds for another conversation of the same outline. A template may go by a message's words."""
        is_any_found = any(_are_in_order([pieces[number]], text) for number in self.lost)
        return not is_any_found and _are_in_order(map(pieces.__getitem__, self.printed), text)


class Accountant:
    def __init__(self, template: Template, tags: re.Pattern[str]) -> None:
        self._template = template
        self._cuts = re.compile(f"({any_of({*tags.findall(template.program.literals), '<think>', '</think>'})})")
        self._outcomes: dict[Any, _Outcome] = {}

    def check(self, messages: Messages, setting: Setting, text: str, weights: Mapping[int, float]) -> list[Passage]:
        """Returns the pieces that aren't in `text`. Refuses a turn that is lost whole."""
        pieces, outline = self._pieces(messages, setting)
        outcome = self._outcomes.get(outline)
        if outcome is None or not outcome.fits(pieces, text):
            if len(self._outcomes) >= _REMEMBERED_OUTLINES:
                self._outcomes.clear()
            outcome = self._outcomes[outline] = self._trace(messages, setting, text, pieces)
        unfound = [number for number in outcome.searched if not _are_in_order([pieces[number]], text)]
        lost = [pieces[number] for number in sorted(outcome.lost + unfound)]
        if lost:
            _refuse_lost_turns(messages, pieces, set(lost), weights)
        return lost

    def _pieces(self, messages: Messages, setting: Setting) -> tuple[list[Passage], Any]:
        """Also gives the outline: all that the template gets, but for the words of the pieces."""
        pieces: list[Passage] = []
        outline: list[Any] = [setting.prompts, setting.tools is None, repr(setting.options)]
        outline += [(message["role"], *message) for message in messages]
        for path, text in strings_in(messages, setting.tools):
            if text and not self._cuts.search(text) and not text[0].isspace() and not text.startswith(notes.SECRET):
                pieces.append(Passage(path, 0, text.rstrip()))  # The same as below, and faster.
                outline.append(path)
                continue
            parts, start = self._cuts.split(text), 0
            for part, tag in zip(parts[::2], [*parts[1::2], ""], strict=True):
                words = part.strip()
                if has_words := bool(notes.with_characters(words).strip()):
                    pieces.append(Passage(path, start + len(part) - len(part.lstrip()), words, tag))
                outline.append(path if has_words and not tag else (path, has_words, tag))
                start += len(part) + len(tag)
        return pieces, tuple(outline)

    def _trace(self, messages: Messages, setting: Setting, text: str, pieces: list[Passage]) -> _Outcome:
        def places(numbers: Sequence[int]) -> dict[int, int] | None:
            """Where those of these pieces begin that are printed. None if the notes change the text."""
            by_path: dict[ValuePath, list[tuple[int, Passage]]] = {}
            for number in numbers:
                by_path.setdefault(pieces[number].path, []).append((number, pieces[number]))
            noted = [_with_aliases(message, _noted(message, (i,), by_path)) for i, message in enumerate(messages)]
            tools = _noted(setting.tools, (_TOOLS,), by_path)
            try:
                rendered = self._template.render(noted, Setting(tools, setting.options, setting.prompts))
            except BadRecordError:
                return None
            plain, found = notes.take_traces(rendered)
            return (
                {n: found[2 * n] for n in numbers if 2 * n in found and 2 * n + 1 in found} if plain == text else None
            )

        searched: list[int] = []
        if (printed := places(range(len(pieces)))) is None:
            printed = {}
            groups: dict[Any, list[int]] = {}
            for number, piece in enumerate(pieces):
                groups.setdefault((_kind_of(piece, messages), piece.path[-1] == "name"), []).append(number)
            for numbers in groups.values():
                of_group = places(numbers)
                printed |= of_group or {}
                searched += numbers if of_group is None else []
        lost = sorted(set(range(len(pieces))) - printed.keys() - set(searched))
        return _Outcome(sorted(printed, key=printed.__getitem__), lost, searched)


def strings_in(messages: Messages, tools: Any = None) -> Iterator[tuple[ValuePath, str]]:
    for index, message in enumerate(messages):
        for key, value in message.items():
            if key in _STRUCTURE or (key in _OTHER_NAMES_OF_REASONING and value == message.get(REASONING[0])):
                continue
            if key == "name" and message["role"] == "tool" and any(c["name"] == value for c in calls_in(messages)):
                continue
            if type(value) is str:
                yield (index, key), value
            else:
                yield from _strings_under(value, (index, key))
    if tools:
        yield from _strings_under(tools, (_TOOLS,))


def _strings_under(value: Any, path: ValuePath) -> Iterator[tuple[ValuePath, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _strings_under(item, (*path, index))
    elif isinstance(value, Mapping):
        structure: tuple[str, ...]
        if path[0] == _TOOLS:  # Templates write a schema's types in words of their own.
            structure = () if path[-1] == "properties" else ("type", "required")
        else:
            structure = ("type", "id") if path[1] == "tool_calls" else ("type",)
            structure = structure if len(path) == 3 else ()
        for key, item in value.items():
            if key not in structure:
                yield from _strings_under(item, (*path, key))


def _noted(value: Any, path: ValuePath, pieces: Mapping[ValuePath, list[tuple[int, Passage]]]) -> Any:
    if isinstance(value, str):
        for number, piece in reversed(pieces.get(path, ())):
            opens, closes = (notes.note(notes.TRACE, 2 * number + edge) for edge in (0, 1))
            value = f"{value[: piece.start]}{opens}{piece.text}{closes}{value[piece.start + len(piece.text) :]}"
        return value
    if isinstance(value, Mapping):
        return {key: _noted(item, (*path, key), pieces) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_noted(item, (*path, index), pieces) for index, item in enumerate(value)]
    return value


def _with_aliases(message: Mapping[str, Any], noted: dict[str, Any]) -> dict[str, Any]:
    """A message has its reasoning under several names, and a template prints one of them."""
    first, *others = REASONING
    return noted | {key: noted[first] for key in others if key in message and message[key] == message.get(first)}


def _are_in_order(pieces: Iterable[Passage], text: str) -> bool:
    at = 0
    for piece in pieces:
        words, found = piece.text, text.find(piece.text, at)
        # A string inside a call or a tool is often printed as JSON.
        if (found < 0 or len(piece.path) > 2) and (escaped := _as_json(words)[1:-1]) != words:
            earlier = text.find(escaped, at, len(text) if found < 0 else found + len(escaped))
            words, found = (words, found) if earlier < 0 else (escaped, earlier)
        if found < 0:
            return False
        at = found + len(words)
    return True


def _kind_of(piece: Passage, messages: Messages) -> remarks.RemarkKind:
    if piece.path[0] == _TOOLS:
        return "left_out_tools"
    index, key, *rest = piece.path
    message = messages[index]
    if key != "content":
        return (
            "left_out_calls" if key == "tool_calls" else "left_out_reasoning" if key in REASONING else "left_out_fields"
        )
    part = message[key][rest[0]] if rest and isinstance(message[key], list) else None
    if is_media(part):
        return "left_out_fields"
    if message["role"] == ASSISTANT and (is_reasoning(part) or re.match(r"</think|<channel\|", piece.before)):
        return "left_out_reasoning"
    by_role: dict[str, remarks.RemarkKind] = {"system": "left_out_system_prompts", "tool": "left_out_results"}
    return by_role.get(message["role"], "left_out_content")


def remark_on(piece: Passage, messages: Messages) -> remarks.Remark:
    kind, name = _kind_of(piece, messages), next(key for key in reversed(piece.path) if isinstance(key, str))
    words = _WORDS.get(kind) or (
        f'the field "{notes.with_characters(name):.40}" of a message is left out, so the model won\'t see it.',
        "If the model should see it, put it into the content with preprocess.",
    )
    return remarks.Remark(kind, *words, notes.with_characters(piece.text), piece.path)


def _refuse_lost_turns(
    messages: Messages, pieces: list[Passage], lost: set[Passage], weights: Mapping[int, float]
) -> None:
    said = [piece for piece in pieces if _kind_of(piece, messages) not in ("left_out_fields", "left_out_tools")]
    printed = {piece.path[0] for piece in said if piece not in lost}
    for piece in (piece for piece in said if piece.path[0] not in printed):
        index = piece.path[0]
        role = notes.with_characters(messages[index]["role"])
        if role == ASSISTANT and weights.get(index):
            what = "tool calls" if "tool_calls" in messages[index] else "content"
            raise LostTurnError(
                f"the chat template leaves out the {what} of message {index + 1}, so the model would learn to say "
                "nothing there.",
                'Pass a template that prints it, or give that message "weight": 0.',
            )
        # A model that has no system or tool role was trained without those messages too.
        if role not in (ASSISTANT, "system", "tool"):
            has_parts = isinstance(messages[index].get("content"), list)
            raise BadRecordError(
                f"the chat template leaves out message {index + 1}, of the role {role!r:.40}.",
                f"Give it a role{' and parts' if has_parts else ''} that the template knows.",
            )


class LostTurnError(BadRecordError):
    """The template leaves out everything in a turn that has loss."""
