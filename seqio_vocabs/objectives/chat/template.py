"""A chat template with its variables: which one serves, and in what form it takes a conversation."""

import dataclasses
import datetime
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.spec import Spec
from seqio_vocabs.objectives.chat import notes
from seqio_vocabs.objectives.chat.messages import (
    ASSISTANT,
    Message,
    Messages,
    ParsedArguments,
    calls_in,
    with_arguments,
    with_functions,
)
from seqio_vocabs.objectives.chat.parts import joined
from seqio_vocabs.objectives.chat.sandbox import Program, compiled

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# What `strftime_now` prints, unless the option "today" gives another. Llama 3's templates fall back on this day too.
TODAY = "2024-07-26"
_OURS = ("messages", "tools", "add_generation_prompt")


@dataclasses.dataclass(frozen=True)
class Setting:
    """All that a template gets beside the messages."""

    tools: list[Any] | None
    options: Mapping[str, Any]
    # Whether the generation prompt follows the conversation.
    prompts: bool = False

    @lazy
    def key(self) -> str:
        return json.dumps([self.tools, self.options], default=repr) if self.tools is not None or self.options else ""


class Template:
    def __init__(self, text: str, tokens: Mapping[str, str]) -> None:
        self.text, self.tokens = text, tokens
        self.program: Program = compiled(text)

    def render(self, messages: Messages, setting: Setting, notes_blocks: bool = False) -> str:
        def strftime_now(format: str) -> str:
            return datetime.datetime.fromisoformat(str(setting.options.get("today", TODAY))).strftime(format)

        variables = {"documents": None, "strftime_now": strftime_now, **self.tokens, **setting.options}
        variables.update(messages=messages, tools=setting.tools, add_generation_prompt=setting.prompts)
        try:
            return self.program.run(variables, notes_blocks)
        except BadRecordError:
            raise
        except Exception as error:  # A template can fail in any way.
            reason = notes.with_characters(notes.take_places(str(error))[0])
            raise TemplateFailedError(
                f"the chat template fails on this conversation ({reason:.300}).", "Fix the template or the record."
            ) from None

    def take(self, messages: Messages, setting: Setting) -> tuple[Messages, str]:
        """The conversation in a form that this template takes, and its text, with notes on any generation blocks."""
        if any(isinstance(message.get("content"), list) for message in messages):
            messages = [joined(m) if self._garbles_parts(m["role"]) else m for m in messages]
        self._check_contents(messages, setting)
        try:
            text = self.render(messages, setting, notes_blocks=True)
        except TemplateFailedError:
            for other in _other_forms(messages):
                try:
                    text = self.render(other, setting, notes_blocks=True)
                except TemplateFailedError:
                    continue
                if self._prints_calls(other, setting) and not _prints_python(other, text):
                    self._check_contents(other, setting)
                    return other, text
            raise
        parsed = (call["arguments"] for call in calls_in(messages) if isinstance(call["arguments"], ParsedArguments))
        if any(arguments and repr(arguments) in text for arguments in parsed):
            messages = [with_arguments(message, _as_text) for message in messages]
            text = self.render(messages, setting, notes_blocks=True)
        return messages, text

    def _prints_calls(self, messages: Messages, setting: Setting) -> bool:
        if not any(calls_in(messages)):
            return True
        note = notes.note(notes.TRACE)
        noted = [with_functions(m, lambda function: {**function, "name": function["name"] + note}) for m in messages]
        try:
            return note in self.render(noted, setting)
        except TemplateFailedError:
            return False

    def prints_text(self) -> bool:
        """Whether it takes a content that is a text. Some templates for images take only parts."""
        return not self._garbles[str]

    def _check_contents(self, messages: Messages, setting: Setting) -> None:
        kinds = {type(m.get("content")) for m in messages if m["role"] in ("user", ASSISTANT) and m.get("content")}
        if self.text == CHATML and (list in kinds or setting.tools or any(calls_in(messages))):
            raise BadRecordError(
                "ChatML can't express tool calls, tools, or content in parts that aren't text.",
                "Pass a template that can. To leave tools out, pass tools_field=None.",
            )
        for kind, other in (str, list), (list, str):
            if kind in kinds and self._garbles[kind]:
                form: dict[type, str] = {str: "a text", list: "a list of parts"}
                hint = "Fix the template." if self._garbles[other] else f"Make it {form[other]} with preprocess."
                given = form[kind] + (" that aren't all text" if kind is list else "")
                raise BadRecordError(f'the chat template doesn\'t print a "content" that is {given}.', hint)

    def _garbles_parts(self, role: str) -> bool:
        if role in ("user", ASSISTANT):
            return self._garbles[list] and not self._garbles[str]
        return self._garbles_parts_of["system" if role in ("system", "developer") else "tool"]

    @lazy
    def _garbles_parts_of(self) -> dict[str, bool]:
        """For the system prompt and a tool's result, whether the template prints a text, and not the same as a part."""
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": {"a": "x"}}}
        question, answer = {"role": "user", "content": "x"}, {"role": ASSISTANT, "content": "", "tool_calls": [call]}

        def prints(role: str, content: Any) -> bool:
            message = {"role": role, "content": content, "name": "tide", "tool_call_id": call["id"]}
            try:
                text = self.render(
                    [message, question] if role == "system" else [question, answer, message], Setting(None, {})
                )
            except BadRecordError:
                return False
            return "WORD0" in text and "'type': " not in text

        parts = [{"type": "text", "text": "WORD0"}]
        return {role: prints(role, "WORD0") and not prints(role, parts) for role in ("system", "tool")}

    @lazy
    def _garbles(self) -> dict[type, bool]:
        """By the type of content, whether the template takes it without complaint and yet doesn't print its text."""
        words = "QUESTION0", "ANSWER0"
        found: dict[type, bool] = {}
        for kind, contents in (str, words), (list, [[{"type": "text", "text": word}] for word in words]):
            probe = [{"role": role, "content": c} for role, c in zip(("user", ASSISTANT), contents, strict=True)]
            try:
                text = self.render(probe, Setting(None, {}))
                found[kind] = words[1] not in text.upper() or "'type': " in text
            except BadRecordError:
                found[kind] = False
        return found


class TemplateFailedError(BadRecordError):
    """The template raised an error. It may take the same conversation in another form."""


def _as_text(arguments: Any) -> str:
    if isinstance(arguments, ParsedArguments):
        return arguments.text
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _other_forms(messages: Messages) -> Iterator[Messages]:
    """Forms that say the same. Templates differ in how they want no content, a call's arguments, and text in parts."""
    contents: list[Callable[[Message], Message]] = [
        dict,
        lambda m: {"content": "", **m},
        lambda m: {"content": None, **m},
    ]
    seen = [messages]
    for with_content in contents:
        for as_text in False, True:
            form = [joined(with_content(with_arguments(m, _as_text) if as_text else m)) for m in messages]
            if form not in seen:
                seen.append(form)
                yield form


def _prints_python(messages: Messages, text: str) -> bool:
    arguments = (call["arguments"] for call in calls_in(messages))
    return any(isinstance(value, dict) and value and repr(value) in text for value in arguments)


def check_options(options: Any) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise DataError(f"template_options is {options!r}.", "Pass a dict, such as {'enable_thinking': False}.")
    if taken := [name for name in _OURS if name in (options or {})]:
        raise DataError(
            f"template_options can't set {taken[0]}.", "Leave that key out. To give tools, put them in the records."
        )
    return dict(options or {})


def choose_texts(spec: Spec, template: str | None) -> tuple[str, str]:
    """The template for a conversation without tools, and for one with them."""
    named = {**({"default": spec.chat_template} if spec.chat_template else {}), **spec.named_templates}
    if template is None and "default" in named:
        return named["default"], named.get("tool_use", named["default"])
    if template in named:
        return named[template], named[template]
    if template == "chatml":
        if not all(spec.find(token) is not None for token in CHATML_TOKENS):
            raise DataError(
                "ChatML needs its two special tokens, and the vocabulary lacks at least one.",
                f"Load the vocabulary with extra_tokens={list(CHATML_TOKENS)}.",
                {"extra_tokens": list(CHATML_TOKENS)},
            )
        return CHATML, CHATML
    if template and "{" in template:
        return template, template
    if not template and not named:
        raise DataError(
            "The tokenizer has no chat template.",
            "Pass Chat(template='chatml'), or a Jinja template.",
            {"chat_template": "chatml"},
        )
    raise DataError(
        f"There is no chat template named {template or 'default'!r}.",
        f"Pass {', '.join(map(repr, [*named, 'chatml']))} or a Jinja template's text.",
    )


def token_variables(spec: Spec) -> dict[str, str]:
    roles = {f"{role}_token": str(spec.tokens[id]) for role, id in spec.roles._asdict().items() if id is not None}
    if not spec.names_bos:
        roles.pop("bos_token", None)
    # SentencePiece stores a token that was added to it with a space mark.
    contents = {str(spec.tokens[token.id]): token.content for token in spec.added}
    return {name: contents.get(token, token) for name, token in {**spec.named_tokens, **roles}.items()}
