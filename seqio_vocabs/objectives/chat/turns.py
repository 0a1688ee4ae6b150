"""Finds what the model must generate in the text of a conversation.

The conversation is rendered once more with notes around each message's text, which must change nothing else. That shows
where every text lies, also where the template rewrites earlier turns. From there, the frame of each turn is matched
letter by letter. What doesn't match is refused.
"""

import bisect
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.objectives.chat import frames, notes
from seqio_vocabs.objectives.chat.frames import Ending, Opening
from seqio_vocabs.objectives.chat.messages import ASSISTANT, REASONING, Message, Messages, calls_in, with_arguments
from seqio_vocabs.objectives.chat.template import Setting, Template

_REMEMBERED_FRAMES = 4096
_TAGS_AROUND = re.compile(r"(<[^<>\s]{1,60}>)?(.+?)(<[^<>\s]{1,60}>)?", re.DOTALL)
_HINT = "Mark the assistant's turns in the template with {% generation %}, or fix the record."


class TurnSpan(NamedTuple):
    start: int
    end: int
    # The index of its message.
    message: int


def _map_content(content: Any, change: Callable[[str], str]) -> Any:
    """Changes the texts that aren't blank: the content, those of its parts, or the strings in a tool's result."""
    if isinstance(content, str):
        return change(content) if content.strip() else content
    if isinstance(content, list):
        return [_map_content(item, change) for item in content]
    if isinstance(content, Mapping):
        keys = ("text", "thinking") if "type" in content else content
        return {key: _map_content(item, change) if key in keys else item for key, item in content.items()}
    return content


def _has_text(message: Message) -> bool:
    return _map_content(message.get("content"), lambda _: "") != message.get("content")


def _with_notes(message: Message, index: int, outer_tags: set[str] | None) -> Message:
    """The notes go inside any space around a text, which templates trim. They look at the start of the assistant's.

    With `outer_tags`, they also go inside the tags that another's text begins and ends with, and those are added to it.
    """
    opens = "" if message["role"] == ASSISTANT else notes.note(notes.OPENS, index)
    closes = notes.note(notes.CLOSES, index)

    def noted(text: str) -> str:
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if outer_tags is not None and opens and (found := _TAGS_AROUND.fullmatch(text, start, end)):
            outer_tags.update(filter(None, (found[1], found[3])))
            start, end = found.span(2)
        return f"{text[:start]}{opens}{text[start:end]}{closes}{text[end:]}"

    return message | {key: _map_content(message[key], noted) for key in ("content", *REASONING) if key in message}


def _places_of_texts(template: Template, messages: Messages, setting: Setting, text: str) -> list[notes.Note]:
    found, places = notes.take_places(
        template.render([_with_notes(m, i, None) for i, m in enumerate(messages)], setting)
    )
    if found == text:
        return places
    # Qwen's templates ask whether a user's text begins and ends with the tags of a tool's result.
    tags: list[set[str]] = [set() for _ in messages]
    noted = list(map(_with_notes, messages, itertools.count(), tags))
    found, places = notes.take_places(template.render(noted, setting))
    if found != text:
        raise BadRecordError(
            "what the chat template writes depends on the words of a message, so the assistant's turns can't be found.",
            _HINT,
        )

    def outside(place: notes.Note) -> notes.Note:
        at, piece_tags = place.offset, tags[place.number]
        if place.kind == notes.OPENS:
            return place._replace(offset=at - next((len(tag) for tag in piece_tags if text.endswith(tag, 0, at)), 0))
        return place._replace(offset=at + next((len(tag) for tag in piece_tags if text.startswith(tag, at)), 0))

    return list(map(outside, places))


class Texts:
    """Where the messages' own texts lie in that of the conversation."""

    def __init__(
        self, template: Template, messages: Messages, setting: Setting, text: str, lost_calls: Collection[Any] = ()
    ) -> None:
        """`lost_calls` are those that the template doesn't print, each as its message's index and its own."""
        self.places, self.lost_calls = _places_of_texts(template, messages, setting, text), lost_calls
        self.ends: dict[int, list[int]] = {}
        for place in self.places:
            if place.kind == notes.CLOSES:
                self.ends.setdefault(place.number, []).append(place.offset)
        self._opens = [place.offset for place in self.places if place.kind == notes.OPENS] + [len(text)]

    def next_other(self, offset: int) -> int:
        """Where the next text begins that isn't the assistant's."""
        return self._opens[bisect.bisect_left(self._opens, offset)]


class TurnFinder:
    def __init__(self, template: Template, tags: re.Pattern[str]) -> None:
        self._template, self._tags = template, tags
        self._frames: dict[Any, tuple[Opening | None, Ending | None]] = {}

    def find(self, messages: Messages, setting: Setting, text: str, texts: Texts) -> list[TurnSpan]:
        spans: list[TurnSpan] = []
        heads = list(
            itertools.takewhile(lambda i: messages[i]["role"] in ("system", "developer"), range(len(messages)))
        )
        question: list[int] = []
        previous, stop = None, ""
        for index in (i for i, message in enumerate(messages) if message["role"] == ASSISTANT):
            since = list(range(len(heads) if previous is None else previous + 1, index))
            if asked := [i for i in since if messages[i]["role"] == "user"]:
                question, before = asked[-1:], heads + since[since.index(asked[-1]) :]
            else:
                before = heads + question + ([] if previous is None else [previous]) + since
            done = spans[-1].end if spans else 0
            # Mistral's templates move the system prompt to the last question, which may come after this turn.
            turn_start = next((texts.ends[i][0] for i in range(index, len(messages)) if i in texts.ends), len(text))
            printed = [
                i for i in before if i in texts.ends and i != previous and done < texts.ends[i][-1] <= turn_start
            ]
            last = max(printed, key=lambda i: texts.ends[i][-1], default=previous)
            if last is not None and last not in before:
                before = heads + [i for i in range(last - 1, index) if i not in heads]
            opening, ending = self._frame(messages, setting, before, last, index, texts)
            if opening is None or ending is None:
                raise _lost(index, "the template prints it in a way that can't be recognized")
            if printed:
                done = texts.ends[last][-1]  # type: ignore[index]
            elif previous is not None:
                opening = opening.after(stop)
            start = self._start(opening, text, done, index)
            end, stop = self._end(ending, messages[index], text, start, texts, index)
            spans.append(TurnSpan(start, end, index))
            previous = index
        return spans

    def _frame(
        self, messages: Messages, setting: Setting, before: list[int], last: int | None, index: int, texts: Texts
    ) -> tuple[Opening | None, Ending | None]:
        after = []
        for later in range(index + 1, len(messages)):
            after.append(later)
            if later in texts.ends or messages[later]["role"] == ASSISTANT:
                break
        sketch = [_sketched(messages[i], number) for number, i in enumerate([*before, index, *after])]
        number = None if last is None else before.index(last)
        key = json.dumps(sketch, default=repr), len(before), number, setting.key, setting.prompts
        if (frame := self._frames.get(key)) is None:
            if len(self._frames) >= _REMEMBERED_FRAMES:
                self._frames.clear()
            frame = self._frames[key] = self._learn(sketch, len(before), number, setting)
        return frame

    def _learn(
        self, sketch: Messages, turn: int, last: int | None, setting: Setting
    ) -> tuple[Opening | None, Ending | None]:
        def render(messages: Messages, prompts: bool) -> str:
            return self._template.render(messages, dataclasses.replace(setting, prompts=prompts))

        def like(message: Message) -> Message:
            has_parts = any(isinstance(m.get("content"), list) for m in sketch if m["role"] == "user")
            return message | {"content": [{"type": "text", "text": message["content"]}]} if has_parts else message

        def plain(*roles: str) -> Messages:
            return [like(frames.stand_in(role, number)) for number, role in enumerate(roles)]

        ending_of = functools.partial(
            frames.ending_of, render, tags=self._tags, eos=self._template.tokens.get("eos_token", "")
        )
        usual = None
        if "tool_calls" in sketch[turn]:
            *through, question = plain("user", ASSISTANT, "user")
            usual = ending_of(through, [question], False, None)
        after = sketch[turn + 1 :] or [like(frames.stand_in("user", turn + 1))]
        opening = frames.opening_of(render, sketch[:turn], last, like)
        ending = ending_of(sketch[: turn + 1], after, len(sketch) == turn + 1, usual)
        # Before a generation prompt, the last turn may end as the earlier ones do. That of gpt-oss does.
        if setting.prompts and (followed := ending_of(sketch[: turn + 1], after, False, usual)):
            ending = ending if followed.is_borrowed else followed
        if opening and ending:
            return opening, ending._replace(usual=usual.stop if usual else ending.stop)
        # A template that leaves calls out has printed no note for them, so their messages get a text.
        filled = [like(frames.stand_in(ASSISTANT, n)) if "tool_calls" in m else m for n, m in enumerate(sketch)]
        return (None, None) if filled == sketch else self._learn(filled, turn, last, setting)

    def _start(self, opening: Opening, text: str, offset: int, index: int) -> int:
        closed, prompt, answered = opening
        # An EOS may close the whole conversation, and then it doesn't come before an answer.
        ended = closed.rstrip().removesuffix(eos) if (eos := self._template.tokens.get("eos_token")) else closed
        before = closed if (answered or "").startswith(closed) else ended
        if prompt == closed and answered and answered.startswith(before) and answered[len(before) :].strip():
            # There is no generation prompt, so what comes before every answer counts as one.
            prompt = answered.rstrip(" ")
        if text.startswith(prompt, offset):
            return offset + len(prompt)
        # A prompt may go on where a finished turn doesn't, as one that opens the reasoning does.
        length = frames.shared_start(prompt, text[offset : offset + len(prompt) + 64], self._tags)
        rests = [prompt[length:].lstrip(), (answered or "")[length:].lstrip()]
        has_header = length > frames.shared_start(prompt, closed, self._tags) or not rests[1]
        # After a tool's result DeepSeek's turns have no header, and a call leaves out the result's last marker.
        needs_none = prompt == closed == answered and self._tags.search(prompt, 0, length)
        if (
            answered is None
            or not (has_header or needs_none)
            or not all(not rest or self._tags.match(rest) for rest in rests)
        ):
            raise _lost(index, "it doesn't begin with the template's generation prompt")
        return offset + length

    def _end(
        self, ending: Ending, message: Message, text: str, start: int, texts: Texts, index: int
    ) -> tuple[int, str]:
        """Finds where a turn ends, and also returns the stop token that was found."""
        limit, text_ends = texts.next_other(start), texts.ends.get(index, [])
        if any(not start <= offset <= limit for offset in text_ends):
            raise _lost(index, "the template prints a part of it among other messages")
        if not text_ends and "tool_calls" not in message and _has_text(message):
            raise _lost(index, "the template doesn't print its text")
        at = named = max(text_ends, default=start)
        for number, call in enumerate(calls_in([message])):
            if (index, number) not in texts.lost_calls and (found := text.find(call["name"], named, limit)) >= 0:
                at = named = found + len(call["name"])
        if not ending.stop and "tool_calls" not in message:
            return at, ""
        if (found := text.find(ending.stop + ending.lead, at, limit)) >= 0 and (ending.stop or ending.lead):
            stop = ending.stop
        elif not ending.usual or (found := text.find(stop := ending.usual, at, limit)) < 0:
            raise _lost(index, "it doesn't end in the token with which the template ends other turns")
        # What a template writes after a call can depend on calls that are further back than a sketch reaches.
        is_last = not ending.lead.strip() and limit == len(text)
        if is_last and ending.usual and text.rstrip().endswith(ending.usual) and text.count(ending.usual, at) == 1:
            found, stop = text.rindex(ending.usual), ending.usual
        return found + len(stop), stop


def _sketched(message: Message, number: int) -> Message:
    text = frames.stand_in("", number)["content"]
    sketch = {key: value for key, value in message.items() if key not in (*REASONING, "weight")}
    if "tool_calls" in message:
        sketch = with_arguments(
            sketch, lambda given: json.dumps({"a": text}) if isinstance(given, str) else {"a": text}
        )
    elif message["role"] == ASSISTANT and not _has_text(message):
        return sketch | {
            "content": [{"type": "text", "text": text}] if isinstance(sketch.get("content"), list) else text
        }
    if "content" in message:
        # The space after a text stays, since some templates trim it and others don't.
        sketch["content"] = _map_content(message["content"], lambda original: text + original[len(original.rstrip()) :])
    return sketch


def _lost(index: int, why: str) -> BadRecordError:
    return BadRecordError(
        f"the assistant's turn in message {index + 1} can't be placed in the rendered text: {why}.", _HINT
    )


def owners_of(blocks: list[tuple[int, int]], messages: Messages, texts: Texts) -> list[TurnSpan]:
    """Which message each of a template's generation blocks belongs to."""
    offsets = [place.offset for place in texts.places]
    groups: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for start, end in blocks:
        low, high = bisect.bisect_right(offsets, start), bisect.bisect_right(offsets, end)
        inside = {p.number for p in texts.places[low:high] if messages[p.number]["role"] == ASSISTANT}
        earlier = texts.places[low - 1].number if low else -1
        later = next(
            (p.number for p in itertools.islice(texts.places, high, None) if p.number > earlier), len(messages)
        )
        between = (i for i in range(earlier + 1, later) if messages[i]["role"] == ASSISTANT)
        groups.setdefault(tuple(sorted(inside) or between), []).append((start, end))
    spans = []
    for owners, group_spans in groups.items():
        if len(owners) not in (1, len(group_spans)):
            raise BadRecordError(
                "the template's generation blocks can't be matched to messages, which weights and loss_on need.",
                "Give each of the assistant's messages one block.",
            )
        spans += [TurnSpan(*block, owner) for block, owner in zip(group_spans, itertools.cycle(owners))]
    return sorted(spans)
