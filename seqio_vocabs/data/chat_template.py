"""Chat templates, rendered as transformers does."""

import dataclasses
import datetime
import json
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from seqio_vocabs.data.records import BadRecord
from seqio_vocabs.errors import DataError
from seqio_vocabs.once import once
from seqio_vocabs.spec import Spec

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


@once
def _compile(text: str) -> jinja2.Template:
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


@dataclasses.dataclass(frozen=True)
class Template:
    text: str
    # The spellings of the tokens with a role, by the names that templates use.
    roles: tuple[tuple[str, str | None], ...]

    def render(self, messages: Messages) -> str:
        if self.text == CHATML and any(not isinstance(m.get("content"), str) or m.get("tool_calls") for m in messages):
            raise BadRecord("ChatML has no place for tool calls or for content in parts. Pass a template that has.")
        try:
            return _compile(self.text).render(
                messages=messages, add_generation_prompt=False, tools=None, documents=None, **dict(self.roles)
            )
        except Exception as error:  # A template can fail in any way.
            raise BadRecord(f"the chat template fails on it ({error}). Mend either.") from None

    def __call__(self, conversation: bytes) -> None:
        """The check of a record, made where its file and line are still known."""
        self.render(json.loads(conversation))


def choose_template(spec: Spec, template: str | None) -> Template:
    if template == "chatml" and not {token.content for token in spec.added} >= set(CHATML_TOKENS):
        raise DataError(f"ChatML needs its two markers. Give the vocabulary extra_tokens={list(CHATML_TOKENS)}.")
    text = CHATML if template == "chatml" else template or spec.chat_template
    if not text:
        raise DataError("The tokenizer has no chat template. Pass Chat(template='chatml'), or a Jinja template.")
    if "{" not in text:
        raise DataError(f"There is no chat template named {text!r}. Pass 'chatml', or a Jinja template's text.")
    _compile(text)
    roles = tuple((f"{role}_token", spec.tokens[id]) for role, id in spec.roles._asdict().items() if id is not None)
    return Template(text, roles)
