"""What a template writes around one of the assistant's turns: the prompt before it, and the token that stops it.

This is learnt from a sketch: the turn and its nearest messages, with a note in place of each text. A sketch is short
and most are alike, so the time for a conversation is linear in its turns.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.core.text import shared_length
from seqio_vocabs.objectives.chat import notes
from seqio_vocabs.objectives.chat.messages import ASSISTANT, Messages

# Messages and whether to add the generation prompt, to their text.
Render = Callable[[Messages, bool], str]


class Opening(NamedTuple):
    """How a template opens an answer. Each field is the text that follows the last message before the turn."""

    # If the conversation ends there, without and with the generation prompt.
    closed: str
    prompted: str
    # Up to the text of a plain answer, if that is followed by more. None if the template gives none.
    answered: str | None

    def after(self, stop: str) -> "Opening":
        """Each text from the end of its first `stop` on. One without it becomes empty."""

        def rest(text: str) -> str:
            return text.partition(stop)[2] if stop else text

        return Opening(rest(self.closed), rest(self.prompted), self.answered and rest(self.answered))


class Ending(NamedTuple):
    # Empty where nothing stops a turn.
    stop: str
    # What follows it, as far as the first tag.
    lead: str
    # Whether the stop is the next message's first marker, since the template has none of its own.
    is_borrowed: bool = False
    # What stops a plain answer.
    usual: str = ""


def stand_in(role: str, number: int) -> dict[str, str]:
    return {"role": role, "content": f"{notes.note(notes.OPENS, number)}x{notes.note(notes.CLOSES, number)}"}


def shared_start(one: str, other: str, tags: re.Pattern[str]) -> int:
    """How far two texts begin alike, without ending inside a tag."""
    length = shared_length(one, other)
    inside = (
        found.start() for text in (one, other) for found in tags.finditer(text) if found.start() < length < found.end()
    )
    return min(inside, default=length)


def _after(noted: str, number: int | None) -> tuple[str, bool] | None:
    """From the end of message `number`, or from the start, up to a later message's text; and whether one comes."""
    text, places = notes.take_places(noted)
    ends = [place.offset for place in places if place.number == number and place.kind == notes.CLOSES]
    if number is not None and not ends:
        return None
    start = max(ends, default=0)
    later = [p.offset for p in places if p.offset >= start and p.number > (-1 if number is None else number)]
    return text[start : min(later, default=len(text))], bool(later)


def _tried(render: Render, messages: Messages, prompts: bool, number: int | None) -> tuple[str, bool] | None:
    try:
        return _after(render(messages, prompts), number)
    except BadRecordError:  # A template may refuse a sketch that it would never be given, such as no message at all.
        return None


def opening_of(render: Render, before: Messages, number: int | None, like: Callable[[dict], dict]) -> Opening | None:
    """`number` is that of the last message in `before` whose text is printed."""
    count = len(before)
    more = [like(stand_in(role, count + index)) for index, role in enumerate((ASSISTANT, "user", ASSISTANT))]
    answered = _tried(render, before + more, False, number) or _tried(render, before + more[:1], False, number)
    closed, prompted = (_tried(render, before, prompts, number) for prompts in (False, True))
    if number is None and answered and not (closed and prompted):
        closed = prompted = "", False
    if not closed or not prompted:
        return None
    return Opening(closed[0], prompted[0], answered[0] if answered and answered[1] else None)


def ending_of(
    render: Render,
    through: Messages,
    after: Messages,
    is_last: bool,
    usual: Ending | None,
    tags: re.Pattern[str],
    eos: str,
) -> Ending | None:
    """How the last message of `through` ends. For one with calls, `usual` is how a plain answer ends."""
    number = len(through) - 1
    final, followed = _tried(render, through, False, number), _tried(render, through + after, False, number)
    if not final or not (followed or is_last):
        return None
    rendered = final[0] if is_last or not followed else followed[0]
    length = shared_start(final[0], (followed or final)[0], tags)
    closing = list(tags.finditer(rendered, 0, length))
    names, differs = [found[0] for found in closing], bool(final[0][length:].strip())
    next_tag = tags.match(rendered, len(rendered) - len(rendered[length:].lstrip()))
    if wanted := [name for name in (usual.stop if usual else "", eos) if name in names]:
        found = closing[names.index(wanted[0])]
    elif next_tag and ((differs or usual.is_borrowed) if usual else not closing):
        # The stop depends on what follows, as gpt-oss's does. Or there is none, and the next role's marker serves.
        return Ending(next_tag[0], _lead(rendered[next_tag.end() :], tags), not differs)
    elif closing:
        # Where only the whole conversation has more after it, that isn't the turn's.
        found = closing[0 if differs and not usual else -1]
    else:
        stop = rendered[:length].rstrip()
        return Ending(stop.lstrip(), _lead(rendered[len(stop) :], tags))
    return Ending(found[0], _lead(rendered[found.end() :], tags))


def _lead(text: str, tags: re.Pattern[str]) -> str:
    return text[: found.end()] if (found := tags.search(text)) else text
