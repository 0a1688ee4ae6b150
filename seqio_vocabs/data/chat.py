"""Conversations to ids and a loss mask, through a chat template."""

import dataclasses
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.data.chat_template import Messages, Template
from seqio_vocabs.data.records import BadRecord, conversation
from seqio_vocabs.engines.python import python_engine
from seqio_vocabs.engines.python.base import TokenFinder
from seqio_vocabs.errors import DataError
from seqio_vocabs.formats.sentencepiece import Piece
from seqio_vocabs.once import once
from seqio_vocabs.spec import AddedToken, SentencePiece, Spec
from seqio_vocabs.text import clean, shared_length


class ChatEncoder:
    """Encodes the template's special tokens as tokens, and those that a message spells as text.

    To tell them apart in one text, the template's get secret names, and the tokenizer is given only those.
    """

    def __init__(self, spec: Spec, template: Template, parse_special_tokens: bool, max_bytes: int) -> None:
        self._template = template
        self._parse_special_tokens = parse_special_tokens
        self._max_bytes = max_bytes
        # In T5's layout a BOS at 0 is what the converter starts the decoder with, and as a target it would be padding.
        self._starts_itself = spec.roles.bos == spec.roles.pad == 0
        self._secret = secrets.token_hex(8)
        control = [id for id in (spec.roles.bos, spec.roles.eos) if id is not None]
        if isinstance(spec.model, SentencePiece):
            control = [id for id, piece in enumerate(spec.model.proto.pieces) if piece.type == Piece.CONTROL]
        added = {id: AddedToken(id, str(spec.tokens[id])) for id in control} | {token.id: token for token in spec.added}
        special = [token for token in added.values() if token.special]
        self._finder = TokenFinder(special)
        self._aliases = {token.content: f"<|{self._secret}:{token.id}|>" for token in special}
        renamed = (dataclasses.replace(t, content=self._aliases.get(t.content, t.content)) for t in added.values())
        self._engine = python_engine(dataclasses.replace(spec, added=tuple(renamed)))
        self._engine.encode([], parse_special_tokens=True)
        self._end_of_turn = re.compile(rf"\s*<\|{self._secret}:\d+\|>")

    def __call__(self, conversations: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Flat ids, a flat loss mask, and each conversation's length."""
        rows = [self._encode_record(record.decode(errors="replace")) for record in conversations]
        ids, masks = (np.concatenate([np.zeros(0, np.int32), *(row[part] for row in rows)]) for part in (0, 1))
        return ids, masks, np.array([len(row[0]) for row in rows], np.int32)

    def _encode_record(self, record: str) -> tuple[np.ndarray, np.ndarray]:
        try:
            return self._encode(conversation("messages", record))
        except BadRecord as error:
            raise DataError(f"The conversation {record[:120]!r}...: {error}") from None

    def _encode(self, messages: Messages) -> tuple[np.ndarray, np.ndarray]:
        messages = messages if self._parse_special_tokens else self._disguised(messages)
        text = clean(self._render(messages), self._max_bytes)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        offsets = [offset for turn in turns for offset in self._span(messages, turn, text)]
        flat, lengths = self._engine.encode([text, *(text[:offset] for offset in offsets)], parse_special_tokens=True)
        ids, *beginnings = np.split(flat, np.cumsum(lengths))[:-1]
        # tokenizers 1.0 has no offsets, so a place in the ids is where the text up to it stops sharing them.
        bounds = [shared_length(ids.tolist(), beginning.tolist()) for beginning in beginnings]
        mask = np.zeros(len(ids), np.int32)
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            mask[start:end] = 1
        first = int(self._starts_itself and ids[:1].tolist() == [0])
        return ids[first:], mask[first:]

    def _span(self, messages: Messages, turn: int, text: str) -> tuple[int, int]:
        """Where a turn lies in `text`, with the token that ends it: what changes when it says something else."""
        marker = f"{self._secret}-turn"
        other = self._render([*messages[:turn], {"role": "assistant", "content": marker}, *messages[turn + 1 :]])
        before, found, after = other.partition(marker)
        if not found:
            return 0, 0
        start = shared_length(before, text)
        end = max(start, len(text) - shared_length(after[::-1], text[::-1]))
        closing = self._end_of_turn.match(text, end)
        return start, closing.end() if closing else end

    def _disguised(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._renamed(value, lambda token: f"{self._secret}x{token.encode().hex()}x")
        if isinstance(value, dict):
            return {self._disguised(key): self._disguised(item) for key, item in value.items()}
        return list(map(self._disguised, value)) if isinstance(value, list) else value

    def _renamed(self, text: str, rename: Callable[[str], str]) -> str:
        return "".join(rename(part) if index % 2 else part for index, part in enumerate(self._finder.split(text)))

    def _render(self, messages: Messages) -> str:
        text = self._renamed(self._template.render(messages), self._aliases.__getitem__)
        return re.sub(f"{self._secret}x([0-9a-f]+)x", lambda found: bytes.fromhex(found[1]).decode(), text)


shared_encoder = once(ChatEncoder)
