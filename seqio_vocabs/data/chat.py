"""Conversations to ids and a loss mask, through a chat template."""

import dataclasses
import datetime
import json
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import numpy as np

from seqio_vocabs.engines.python import python_engine
from seqio_vocabs.engines.python.base import TokenFinder
from seqio_vocabs.errors import DataError
from seqio_vocabs.formats.sentencepiece import Piece
from seqio_vocabs.once import once
from seqio_vocabs.spec import AddedToken, SentencePiece, Spec
from seqio_vocabs.text import clean, shared_length

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
Messages = list[dict[str, Any]]


class _Generation(jinja2.ext.Extension):
    """Accepts transformers' `{% generation %}` blocks. The assistant's turns are found without them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def compile_template(text: str) -> jinja2.Template:
    """With the settings and helpers that transformers gives templates, in Jinja's sandbox."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **settings: json.dumps(value, **{"ensure_ascii": False, **settings})
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda f: datetime.datetime.now().strftime(f)
    )
    try:
        return environment.from_string(text)
    except jinja2.TemplateSyntaxError as error:
        raise DataError(f"The chat template, line {error.lineno}: {error.message} Mend it.") from None


def choose_template(spec: Spec, template: str | None) -> str:
    if template == "chatml":
        if not {token.content for token in spec.added} >= set(CHATML_TOKENS):
            raise DataError(f"ChatML needs its two markers. Give the vocabulary extra_tokens={list(CHATML_TOKENS)}.")
        return CHATML
    text = template or spec.chat_template
    if not text:
        raise DataError("The tokenizer has no chat template. Pass Chat(template='chatml'), or a Jinja template.")
    if "{" not in text:
        raise DataError(f"There is no chat template named {text!r}. Pass 'chatml', or a Jinja template's text.")
    return text


class ChatEncoder:
    """Encodes the template's special tokens as tokens, and those that a message spells as text.

    To tell them apart in one text, the template's get secret names, and the tokenizer is given only those.
    """

    def __init__(self, spec: Spec, template: str, parse_special_tokens: bool, max_bytes: int) -> None:
        self._template = compile_template(template)
        self._parse_special_tokens = parse_special_tokens
        self._max_bytes = max_bytes
        self._roles = {f"{role}_token": spec.tokens[id] for role, id in spec.roles._asdict().items() if id is not None}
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
        rows = [self._encode(json.loads(conversation)) for conversation in conversations]
        ids, masks = (np.concatenate([np.zeros(0, np.int32), *(row[part] for row in rows)]) for part in (0, 1))
        return ids, masks, np.array([len(row[0]) for row in rows], np.int32)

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
        try:
            text = self._template.render(
                messages=messages, add_generation_prompt=False, tools=None, documents=None, **self._roles
            )
        except Exception as error:  # A template can fail in any way.
            beginning = json.dumps(messages, ensure_ascii=False)[:120]
            raise DataError(
                f"The chat template failed ({error}) on the conversation {beginning}... Mend either."
            ) from None
        text = self._renamed(text, self._aliases.__getitem__)
        return re.sub(f"{self._secret}x([0-9a-f]+)x", lambda found: bytes.fromhex(found[1]).decode(), text)


shared_encoder = once(ChatEncoder)
