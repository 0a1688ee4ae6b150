"""One chat template's way from a conversation to ids and loss weights."""

import bisect
import contextlib
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.spec import SentencePiece, Spec
from seqio_vocabs.core.text import SPACE_MARK, clean, shared_length
from seqio_vocabs.objectives.chat import notes
from seqio_vocabs.objectives.chat.accounts import Accountant, Passage, remark_on
from seqio_vocabs.objectives.chat.layouts import Conversation
from seqio_vocabs.objectives.chat.markers import Disguise, Markers
from seqio_vocabs.objectives.chat.messages import ASSISTANT, REASONING, ROLES, Messages, map_texts
from seqio_vocabs.objectives.chat.template import Setting, Template, token_variables
from seqio_vocabs.objectives.chat.turns import Texts, TurnFinder, owners_of
from seqio_vocabs.objectives.spelling import remark_on_spelled
from seqio_vocabs.sources import remarks
from seqio_vocabs.sources.records import listed
from seqio_vocabs.tokenizer.tables import Tables
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# Ids, and a weight for each.
WeightedIds = tuple[np.ndarray, np.ndarray]


class Rendered(NamedTuple):
    # Alternately text and one of the template's markers.
    parts: list[str]
    # From where to where in their joined text, and with what weight. The rest has `background`.
    spans: list[tuple[int, int, float]]
    background: float
    # One for each string of the conversation that the template has left out.
    left_out: list[remarks.Remark]

    def answers_without_reasoning(self) -> set[int]:
        """The indices of the messages whose reasoning was left out."""
        return {int(remark.path[0]) for remark in self.left_out if remark.kind == "left_out_reasoning"}


def drops_bos(spec: Spec) -> bool:
    """Whether to leave the BOS out. At id 0 the converter starts the decoder with it, and as a target it is padding."""
    return spec.roles.bos == spec.roles.pad == 0


class ChatEncoder:
    """Get it with `tables.shared(ChatEncoder, text)`."""

    def __init__(self, tables: Tables, text: str) -> None:
        self._tables = tables
        self._template = Template(text, token_variables(tables.spec))
        self.markers = Markers(tables.spec, self._template)
        # A template names a role by comparing it with a string.
        self._named_roles = set(self._template.program.literals.split("\0"))
        self._turns = TurnFinder(self._template, self.markers.tags)
        self._accountant = Accountant(self._template, self.markers.tags)
        self._is_marker = np.zeros(len(tables.spec.tokens), bool)
        self._is_marker[list(self.markers.ids.values())] = True

    @lazy
    def writes_bos(self) -> bool:
        """Whether the template begins a conversation with the tokenizer's BOS."""
        bos = self._template.tokens.get("bos_token")
        try:
            return bool(bos) and self._template.take([self._probe("user")], Setting(None, {}))[1].startswith(str(bos))
        except BadRecordError:  # It needs options or a system prompt that only the user has.
            return "bos_token" in self._template.program.names

    @lazy
    def drops_earlier_reasoning(self) -> bool:
        """Whether the template prints the reasoning of the last answer, and not that of one before a later question."""
        thought = notes.note(notes.TRACE)
        turns = [self._probe("user"), self._probe(ASSISTANT) | dict.fromkeys(REASONING, thought)]
        later = [self._probe("user"), self._probe(ASSISTANT)]
        try:
            alone, followed = (
                self._template.take(conversation, Setting(None, {}))[1] for conversation in (turns, turns + later)
            )
        except BadRecordError:
            return False
        return thought in alone and thought not in followed

    def _probe(self, role: str) -> dict[str, Any]:
        return {"role": role, "content": "x" if self._template.prints_text() else [{"type": "text", "text": "x"}]}

    def render_with_all_reasoning(
        self, conversation: Conversation, loss_on: str, tokenizer: Tokenizer
    ) -> list[Rendered]:
        """`encode_with_all_reasoning` describes the result."""
        whole, messages = self.render(conversation, loss_on, tokenizer), conversation.messages
        if not (lacking := whole.answers_without_reasoning()):
            return [whole]
        weights = _weights_of(messages, loss_on, needs_loss=False)
        pending = {index for index in lacking if weights.get(index) and messages[index]["role"] == ASSISTANT}
        shorter: list[Rendered] = []
        moved: set[int] = set()
        for last in sorted(pending, reverse=True):
            if last in moved:
                continue
            # The answers before a call's result keep their reasoning too, so one sequence may train several.
            beginning = _with_loss_on(pending - moved, conversation, last + 1)
            trained = {index for index in pending - moved if index <= last}
            trained -= self.render(beginning, "assistant", tokenizer).answers_without_reasoning()
            if last in trained:
                rendered = self.render(_with_loss_on(trained, conversation, last + 1), "assistant", tokenizer)
                shorter.insert(0, rendered._replace(left_out=[]))
                moved |= trained
        if not moved:  # The template prints no reasoning at all.
            return [whole]
        rest = [message | {"weight": 0} if index in moved else message for index, message in enumerate(messages)]
        whole = self.render(conversation._replace(messages=rest), loss_on, tokenizer)
        left_out = [one for one in whole.left_out if one.kind != "left_out_reasoning" or one.path[0] not in moved]
        return [*shorter, whole._replace(left_out=left_out)]

    def _check_roles(self, conversation: Conversation) -> None:
        """Most templates print any role, so a misspelled "assistant" would lose its loss and nothing would fail."""
        for number, message in enumerate(conversation.messages, 1):
            role = message["role"]
            is_known = role in ROLES or role in conversation.other_roles or role in self._named_roles
            if not is_known and f"<|{role}|>" not in self.markers.ids:
                raise BadRecordError(
                    f"message {number} has the role {role!r:.40}, which the chat template doesn't name.",
                    f'Correct it to "user", "assistant", "system" or "tool". If it is meant as a role of its own, '
                    f"without loss, give the objective other_roles=[{role!r:.40}].",
                )

    def render(
        self, conversation: Conversation, loss_on: str | None, tokenizer: Tokenizer, prompts: bool = False
    ) -> Rendered:
        """Without `loss_on`, nothing has loss."""
        self._check_roles(conversation)
        weights = _weights_of(conversation.messages, loss_on, needs_loss=not prompts) if loss_on else {}
        messages, setting, noted = self._take(conversation, tokenizer, prompts)
        text, edges = notes.take_places(noted)
        if self._template.program.builds_blocks and text != self._template.render(messages, setting):
            raise BadRecordError(
                "the chat template changes the text of a generation block after writing it, so the loss can't be "
                "placed.",
                "Put the generation block around the final text.",
            )
        # A prompt's ids are wanted even if an earlier answer is lost.
        lost = self._accountant.check(messages, setting, text, {} if prompts else weights)
        spans = self._spans(messages, setting, text, edges, weights, loss_on == "all", lost)
        if len(text) > tokenizer.max_document_bytes // 4 or not text.isascii():
            text = clean(text, tokenizer.max_document_bytes)
        parts = self.markers.split(text)
        if notes.SECRET in text:
            moved = notes.offsets_with_characters(text)
            spans = [(moved(start), moved(end), weight) for start, end, weight in spans]
            parts = list(map(notes.with_characters, parts))
        return Rendered(parts, spans, float(loss_on == "all"), [remark_on(piece, messages) for piece in lost])

    def _take(self, conversation: Conversation, tokenizer: Tokenizer, prompts: bool) -> tuple[Messages, Setting, str]:
        """The conversation as the template gets it, with the markers that it spells disguised, and its text."""

        def take(disguise: Disguise | None) -> tuple[Messages, Setting, str]:
            messages, tools, options, users_options, _ = conversation
            if disguise:
                messages, tools = list(map(disguise.message, messages)), map_texts(tools, disguise.text)
                options = {n: x if n in users_options else map_texts(x, disguise.text) for n, x in options.items()}
            setting = Setting(tools, options, prompts)
            messages, noted = self._template.take(messages, setting)
            return messages, setting, noted

        if tokenizer.parses_special_tokens:
            return take(None)
        taken = take(disguise := Disguise(self.markers, tokenizer.kept_markers))
        remark_on_spelled(disguise.spelled)
        if any(marker in self._template.program.literals for marker in disguise.spelled):
            # The template may look for the marker, as Qwen's does for `<tool_response>`, and then must find it.
            with contextlib.suppress(BadRecordError):
                if notes.with_characters(taken[2]) != (real := take(None)[2]):
                    legible = take(Disguise(self.markers, tokenizer.kept_markers, is_legible=True))
                    return legible if notes.with_characters(legible[2]) == real else taken
        return taken

    def _spans(
        self,
        messages: Messages,
        setting: Setting,
        text: str,
        edges: list[notes.Note],
        weights: dict[int, float],
        is_all: bool,
        lost: list[Passage],
    ) -> list[tuple[int, int, float]]:
        program, is_even = self._template.program, set(weights.values()) <= {1}
        if not weights or (is_all and is_even):
            return []
        blocks = _blocks(edges) if program.has_blocks else []
        if is_even and program.has_blocks:
            return [(start, end, 1.0) for start, end in blocks]
        calls = {(p.path[0], p.path[2]) for p in lost if p.path[1] == "tool_calls" and p.path[-1] == "name"}
        texts = Texts(self._template, messages, setting, text, calls)
        found = (
            owners_of(blocks, messages, texts)
            if program.has_blocks
            else self._turns.find(messages, setting, text, texts)
        )
        spans = [(start, end, weights[index]) for start, end, index in found]
        for opens, closes in itertools.pairwise(texts.places) if is_all else ():
            if opens.kind == notes.OPENS and opens.number in weights:
                spans.append((opens.offset, closes.offset, weights[opens.number]))
        return spans

    def encode(self, batch: Sequence[Rendered]) -> list[WeightedIds]:
        flat, lengths = self.markers.engine.encode(
            [self._aliased(one.parts) for one in batch], parse_special_tokens=True
        )
        encoded = []
        for rendered, ids in zip(batch, np.split(flat, np.cumsum(lengths)), strict=False):
            ids = self._without_dummy_prefix(ids, rendered.parts)
            markers = np.flatnonzero(self._is_marker[ids])
            if len(markers) != len(rendered.parts) // 2:
                markers = self._written_markers(ids, markers, rendered.parts)
            weights = np.full(len(ids), rendered.background, np.float32)
            for (first, last), (*_, weight) in zip(
                self._token_spans(rendered, ids, markers), rendered.spans, strict=True
            ):
                weights[first:last] = weight
            first = int(drops_bos(self._tables.spec) and ids[:1].tolist() == [0])
            encoded.append((ids[first:], weights[first:]))
        return encoded

    def _aliased(self, parts: Sequence[str]) -> str:
        aliased = list(parts)
        aliased[1::2] = map(self.markers.alias, parts[1::2])
        return "".join(aliased)

    def _without_dummy_prefix(self, ids: np.ndarray, parts: Sequence[str]) -> np.ndarray:
        """SentencePiece puts a space before every text. transformers puts none before a marker."""
        spec = self._tables.spec
        has_one = (
            isinstance(spec.model, SentencePiece) and not parts[0] and len(ids) and spec.tokens[ids[0]] == SPACE_MARK
        )
        return ids[1:] if has_one else ids

    def _written_markers(self, ids: np.ndarray, markers: np.ndarray, parts: Sequence[str]) -> np.ndarray:
        """UNK may stand for an unknown letter too, and a user may have named an ordinary token as special."""
        spec = self._tables.spec
        ordinary = [spec.roles.unk, *(token.id for token in spec.added if token.ordinary)]
        written = [self.markers.ids[name] for name in parts[1::2]]
        strict = markers[~np.isin(ids[markers], [id for id in ordinary if id is not None and id not in written])]
        if ids[strict].tolist() != written:
            raise BadRecordError(
                "the tokenizer turns a part of a message's text into one of the template's special tokens.",
                "Remove that text from the message.",
            )
        return strict

    def _token_spans(self, rendered: Rendered, ids: np.ndarray, markers: np.ndarray) -> list[tuple[int, int]]:
        """A token that lies across a span's edge counts as inside, as it does in transformers."""
        parts = rendered.parts
        starts = list(itertools.accumulate(map(len, parts), initial=0))
        # By part, its tokens.
        bounds = [0, *itertools.chain.from_iterable((at, at + 1) for at in markers.tolist()), len(ids)]
        sizes: dict[int, Any] = {}

        def token_at(offset: int, is_end: bool) -> int:
            part = (bisect.bisect_left if is_end else bisect.bisect_right)(starts, offset) - 1
            if not 0 <= part < len(parts):
                return 0 if part < 0 else len(ids)
            text, within, low, high = parts[part], offset - starts[part], bounds[part], bounds[part + 1]
            if part % 2 or within == (len(text) if is_end else 0):
                return high if is_end else low
            if part not in sizes:
                sizes[part] = self._byte_ends(text, ids[low:high])
            if sizes[part] is None:
                return low + self._shared_tokens(parts, part, within, ids[low:high], is_end)
            token_ends, offsets = sizes[part]
            at = within if offsets is None else offsets[within]
            return low + int(
                token_ends.searchsorted(at, "left") + 1 if is_end else token_ends.searchsorted(at, "right")
            )

        return [
            (token_at(start, False), token_at(end, True)) if start < end else (0, 0) for start, end, _ in rendered.spans
        ]

    @lazy
    def _token_bytes(self) -> np.ndarray | None:
        table = self._tables.token_bytes
        return None if table is None else np.array(table.later, object)

    def _byte_ends(self, text: str, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None] | None:
        """Where each token ends in the text's bytes, and each letter begins. None if the tokens spell another text."""
        if self._token_bytes is None:
            return None
        pieces, data = self._token_bytes[ids].tolist(), text.encode()
        if (spelled := b"".join(pieces)) not in (data, b" " + data):
            return None
        ends = np.fromiter(itertools.accumulate(map(len, pieces)), np.int64, len(pieces)) - (len(spelled) - len(data))
        return ends, None if text.isascii() else np.flatnonzero(np.frombuffer(data + b" ", np.uint8) >> 6 != 2)

    def _shared_tokens(self, parts: Sequence[str], part: int, within: int, ids: np.ndarray, is_end: bool) -> int:
        """tokenizers 1.0 has no offsets, so a place in the ids is where the text up to it stops sharing them."""
        beginning = [parts[0][:within]] if not part else ["", parts[part - 1], parts[part][:within]]
        found = self.markers.engine.encode([self._aliased(beginning)], parse_special_tokens=True)[0].tolist()
        found = found[found.index(self.markers.ids[parts[part - 1]]) + 1 :] if part else found
        shared = shared_length(found, ids.tolist())
        return min(shared + (is_end and shared < len(found)), len(ids))


def _with_loss_on(answers: Collection[int], conversation: Conversation, end: int) -> Conversation:
    """The first `end` messages, of which only those with these indices keep their weights."""
    messages = conversation.messages[:end]
    return conversation._replace(messages=[m if i in answers else m | {"weight": 0} for i, m in enumerate(messages)])


def _weights_of(messages: Messages, loss_on: str, needs_loss: bool) -> dict[int, float]:
    """By index, for the assistant's messages and any other that has a weight."""
    weights = {}
    for index, message in enumerate(messages):
        if message["role"] == ASSISTANT or (loss_on == "all" and "weight" in message):
            weights[index] = message.get("weight", 1)
        elif message.get("weight") == 1:
            # Some datasets fill in the default on every message.
            cause = "only the assistant's messages get loss, so the weight of 1 on the other messages is ignored."
            remarks.add(remarks.Remark("left_out_fields", cause, "To train on every turn, pass loss_on='all'."))
        elif message.get("weight"):
            raise BadRecordError(
                f"message {index + 1} has a weight, but only the assistant's get loss.",
                "Remove it, or pass loss_on='all'.",
            )
    if needs_loss and not weights and loss_on != "all":
        roles = listed(dict.fromkeys(message["role"] for message in messages))
        raise BadRecordError(
            f'no message has the role "assistant" (it has {roles}), so nothing would get loss.',
            "Give the model's turns that role.",
        )
    last = max(weights, default=0)
    return {index: weight if loss_on != "last" or index == last else 0 for index, weight in weights.items()}


def _blocks(edges: Sequence[notes.Note]) -> list[tuple[int, int]]:
    blocks, opened = [], []
    for edge in edges:
        if edge.kind == notes.BLOCK_OPENS:
            opened.append(edge.offset)
        elif opened:
            blocks.append((opened.pop(), edge.offset))
    if opened or not blocks:
        raise BadRecordError(
            "the chat template writes no complete generation block for this conversation.",
            "Fix the template or the record.",
        )
    return blocks
