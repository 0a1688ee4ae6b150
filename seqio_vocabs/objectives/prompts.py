"""Conversations to generate from."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.core.identity.comparing import always_stored
from seqio_vocabs.objectives.base import Example, Feature, Features, Objective, key_of
from seqio_vocabs.objectives.chat import accounts, layouts
from seqio_vocabs.objectives.chat.conversations import encode_prompt, is_whole_sequence, last_answer
from seqio_vocabs.objectives.chat.encoder import drops_bos
from seqio_vocabs.objectives.chat.layouts import Conversation
from seqio_vocabs.objectives.chat.messages import ASSISTANT, REASONING, Message
from seqio_vocabs.objectives.chat.objective import check_template, template_key
from seqio_vocabs.objectives.chat.parts import joined
from seqio_vocabs.objectives.chat.template import Template, choose_texts, token_variables
from seqio_vocabs.objectives.metrics import exact_match, strip_reasoning
from seqio_vocabs.sources import remarks
from seqio_vocabs.sources.records import Fields
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

_FEATURES = ("inputs", "targets")


@dataclasses.dataclass(frozen=True)
class Prompts(Objective):
    """Conversations for a model to generate answers to. This is the objective "prompts".

    It reads the records that `Chat` reads, and also a record with only a "prompt". Each example has two features.
    Neither ends in EOS, and their texts are in "inputs_pretokenized" and "targets_pretokenized".

    - "inputs" is the conversation before its closing answer, followed by the template's generation prompt.
    - "targets" is that answer, as the reference. It is empty if the conversation doesn't end in an answer. An answer
      with tool calls is written as the template writes it.

    `field`, `template`, `tools_field`, `template_options` and `other_roles` are as for `Chat`.

    Args:
        too_long: What happens to an example that is longer than its length: "error", "drop" or "truncate". A truncated
            prompt has lost its generation prompt.
        metric_fns: The Task's metrics, for `seqio.Evaluator`.
        postprocess_fn: Prepares predictions and targets for the metrics. By default it keeps what follows any
            `</think>`, without the whitespace around it.
    """

    field: str = "messages"
    template: str | None = None
    _: dataclasses.KW_ONLY
    tools_field: str | None = "tools"
    template_options: Mapping[str, Any] | None = None
    too_long: str = "error"
    metric_fns: Sequence[Callable[..., Mapping[str, Any]]] = (exact_match,)
    postprocess_fn: Callable[..., Any] | None = strip_reasoning
    other_roles: Sequence[str] = ()

    def fields(self) -> Fields:
        return layouts.fields_of(self.field, self.tools_field)

    def _later_fields(self) -> tuple[str, ...]:
        return layouts.later_fields_of(self.field)

    def features(self, tokenizer: Tokenizer) -> Features:
        check_template(tokenizer, self.template, self.template_options)
        return dict.fromkeys(_FEATURES, Feature())

    def encoded_features(self, tokenizer: Tokenizer) -> Features:
        text = Feature(rank=0, dtype="string", holds_ids=False)
        return {**self.features(tokenizer), **{f"{name}_pretokenized": text for name in _FEATURES}}

    def _is_sequence(self, tokenizer: Tokenizer) -> bool:
        return is_whole_sequence(tokenizer, self.template)

    def _lacks_bos(self, tokenizer: Tokenizer) -> bool:
        return drops_bos(tokenizer._spec)

    def cache_key(self, tokenizer: Tokenizer) -> dict[str, Any]:
        key = {"objective": "prompts", "field": self.field, "tools_field": self.tools_field}
        key |= always_stored(other_roles=sorted(self.other_roles))
        return key_of(self, Prompts, key | template_key(tokenizer, self.template, self.template_options), tokenizer)

    def evaluation(self) -> dict[str, Any]:
        return {"metric_fns": list(self.metric_fns), "postprocess_fn": self.postprocess_fn}

    def stop_id(self, tokenizer: Tokenizer) -> int:
        """Returns the id with which the chat template of `tokenizer` ends an answer. Generation should stop at it.

        Raises:
            DataError: The template ends an answer with no special token.
        """
        parts = [{"type": "text", "text": "x"}]
        text = choose_texts(tokenizer._spec, self.template)[0]
        content = "x" if Template(text, token_variables(tokenizer._spec)).prints_text() else parts
        messages = [{"role": role, "content": content} for role in ("user", ASSISTANT, "user")]
        # Some templates have no stop of their own, and the next turn's marker serves.
        for count in 2, 3:
            conversation = Conversation(messages[:count], None, self.template_options or {})
            if (stop := last_answer(tokenizer, conversation, self.template).stop) is not None:
                return stop
        raise DataError(
            "The chat template ends an answer with no special token, so generation wouldn't know where to stop.",
            "Use a template that ends each answer with one, such as EOS.",
        )

    def conversation(self, record: Mapping[str, Any]) -> Conversation:
        """Returns the messages, tools and template options in `record`. Override this to read other records."""
        messages = layouts.messages_of(record, self.field, prompt_has_loss=True, needs_answer=False)
        return layouts.with_setting(messages, record, self.tools_field, self.template_options, self.other_roles)

    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> Example | None:
        whole = self.conversation(record)
        *before, last = whole.messages
        has_answer = last["role"] == ASSISTANT
        if has_answer and not before:
            raise BadRecordError("the conversation has an answer and no prompt.", "Add the user's message.")
        ids, text = encode_prompt(tokenizer, whole._replace(messages=before) if has_answer else whole, self.template)
        reference = self._reference(whole, last, tokenizer) if has_answer else ""
        return {
            "inputs": ids,
            "inputs_pretokenized": text,
            "targets": np.array(tokenizer.encode(reference), np.int32),
            "targets_pretokenized": reference,
        }

    def _reference(self, whole: Conversation, answer: Message, tokenizer: Tokenizer) -> str:
        """A plain answer is its text. Only the template knows how a model writes any other, such as a call."""
        plain = joined(answer)
        if not isinstance(plain.get("content"), str) or "tool_calls" in plain:
            return last_answer(tokenizer, whole, self.template).text
        for path, text in accounts.strings_in([plain]):
            if path[1] != "content" and text.strip():
                kind: remarks.RemarkKind = "left_out_reasoning" if path[1] in REASONING else "left_out_fields"
                cause = f'only an answer\'s content is used as the reference, so its "{path[1]:.40}" is left out.'
                remarks.add(remarks.Remark(kind, cause, "For a metric that needs it, use keep_fields.", text, path))
        return plain["content"]
