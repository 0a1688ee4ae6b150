"""Keeps a message from forging the template's markers.

A marker that a message spells is disguised while the template runs. Those that are left are the template's own. They
get secret names, and the tokenizer is given only those names, so that what a message spells is encoded as text.
"""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.core.once import once_per_owner
from seqio_vocabs.core.spec import AddedToken, SentencePiece, Spec
from seqio_vocabs.core.text import SPACE_MARK
from seqio_vocabs.formats.sentencepiece import Piece, with_pieces
from seqio_vocabs.objectives.chat import notes
from seqio_vocabs.objectives.chat.messages import ASSISTANT, Message, Messages, map_texts
from seqio_vocabs.objectives.chat.template import Setting, Template
from seqio_vocabs.objectives.chat.turns import Texts, TurnFinder
from seqio_vocabs.tokenizer.engines import LibraryEngine, library_engine

# How markers are spelled. Those that the tokenizer has no token for still show where a turn ends.
_TAG = r"<[^<>\s\"']{1,60}>|\[/?[A-Z_]{2,40}\]"
_ROLES = ("system", "developer", "user", ASSISTANT, "tool", "ipython", "observation", "function", "model")


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def _matched_tokens(spec: Spec) -> dict[int, AddedToken]:
    """The tokens that are matched whole, before the model runs."""
    own = {id: AddedToken(id, str(spec.tokens[id])) for id in (spec.roles.bos, spec.roles.eos) if id is not None}
    if isinstance(spec.model, SentencePiece):
        pieces = (
            (id, p) for id, p in enumerate(spec.model.proto.pieces) if p.type in (Piece.CONTROL, Piece.USER_DEFINED)
        )
        own = {id: AddedToken(id, piece.piece, special=piece.type == Piece.CONTROL) for id, piece in pieces}
    return own | {token.id: token for token in spec.added}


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
            taken, _ = template.take(messages, setting, warns=False)
            yield taken, setting, template.render(taken, setting)


class Markers:
    def __init__(self, spec: Spec, template: Template) -> None:
        probes = list(_probes(template))
        written = "\0".join([template.program.literals, *template.tokens.values(), *(text for *_, text in probes)])
        matched = _matched_tokens(spec)
        # A word or a run of spaces isn't a marker, though a tokenizer may have it as an added token.
        tokens = [
            token
            for token in matched.values()
            if token.special
            or (token.content in written and re.search(r"[^\w\s▁]", token.content) and len(token.content) > 2)
        ]
        self.ids = {token.content: token.id for token in tokens}
        self._any = re.compile(f"({_any_of(self.ids)})")
        self.tags = re.compile(f"{_any_of(name for name in self.ids if name in written)}|{_TAG}")
        self._in_answers = re.compile(f"({_any_of(self._written_in_answers(template, probes))})")
        self._beginnings = {name[:end] for name in self.ids for end in range(1, len(name))}
        self._first_letters = re.compile(_any_of({name[0] for name in self.ids}))
        self._longest = max(map(len, self.ids), default=0)
        self.engine = _renamed_engine(spec, tuple(tokens))

    def _written_in_answers(self, template: Template, probes: list[Any]) -> set[str]:
        """The markers that a model writes inside its own answer, such as `<think>`, and that frame no message."""
        inside, outside = set(), set()
        for messages, setting, text in probes:
            try:
                spans = TurnFinder(template, self.tags).find(
                    messages, setting, text, Texts(template, messages, setting, text)
                )
            except BadRecordError:
                outside.update(self._any.findall(text))
                continue
            # The description of tools shows how to call one, before the first turn.
            done = spans[0].start if setting.tools else 0
            for start, end, _ in spans:
                *within, stop = self._any.findall(text, start, end) or [""]
                inside.update(within)
                outside.update(self._any.findall(text, done, start), [stop])
                done = end
        # These are the model's own, also where the generation prompt opens the reasoning for it.
        return (inside - outside) | {name for name in self.ids if "think" in name.lower()}

    def disguised(self, message: Message) -> Message:
        if message["role"] == ASSISTANT:
            return map_texts(message, self._disguised_answer)
        disguised = map_texts(message, self.disguised_text)
        # Some templates make a marker of the role.
        if (role := message["role"]) not in _ROLES and role and f"<|{role}|>" in self.ids:
            disguised["role"] = notes.note(notes.CHARACTER, ord(role[0])) + role[1:]
        return disguised

    def _disguised_answer(self, text: str) -> str:
        if not self._first_letters.search(text):
            return text
        return "".join(
            part if index % 2 else self.disguised_text(part) for index, part in enumerate(self._in_answers.split(text))
        )

    def disguised_text(self, text: str) -> str:
        """A note stands for the first letter of each marker, and of one that the next text could complete."""
        if not self._first_letters.search(text):
            return text
        end = len(text.rstrip())

        def replaced(found: re.Match[str]) -> str:
            at = found.start()
            is_marker = self._any.match(text, at) or (end - at < self._longest and text[at:end] in self._beginnings)
            return notes.note(notes.CHARACTER, ord(found[0])) if is_marker else found[0]

        return self._first_letters.sub(replaced, text)

    def split(self, text: str) -> list[str]:
        """Text and the template's own markers, by turns."""
        return self._any.split(text)

    def alias(self, marker: str) -> str:
        return _alias(self.ids[marker])


def _alias(id: int) -> str:
    return f"<|{notes.SECRET[::-1]}:{id}|>"


@once_per_owner
def _renamed_engine(spec: Spec, markers: Collection[AddedToken]) -> LibraryEngine:
    renamed = {token.id: dataclasses.replace(token, content=_alias(token.id), special=True) for token in markers}
    if isinstance(spec.model, SentencePiece):
        # A piece leaves the space before it alone, as it does in transformers. But one of `extra_tokens` is stored
        # with a space mark of its own, and takes that space, as it does in `encode`.
        pieces = spec.model.proto.pieces
        bare = [t.id for t in markers if t.id >= len(pieces) or pieces[t.id].piece != SPACE_MARK + t.content]
        if spec.prefix_after_markers:
            renamed |= {id: dataclasses.replace(renamed[id], prepend_scheme="always") for id in bare}
        spec = with_pieces(spec, {id: _alias(id) for id in bare})
    added = {token.id: token for token in spec.added} | renamed
    engine = library_engine(dataclasses.replace(spec, added=tuple(added.values())))
    engine.encode([], parse_special_tokens=True)
    return engine
