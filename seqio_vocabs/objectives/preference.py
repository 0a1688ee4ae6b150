"""Pairs of a chosen and a rejected answer, as DPO and reward models take them."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.core.identity.comparing import always_stored
from seqio_vocabs.core.text import shared_length
from seqio_vocabs.objectives.base import (
    LOSS_MASK,
    SIDES,
    Example,
    Feature,
    Features,
    Objective,
    eos_of,
    key_of,
    loss_mask,
)
from seqio_vocabs.objectives.chat import layouts
from seqio_vocabs.objectives.chat import objective as chat
from seqio_vocabs.objectives.chat.conversations import default_encoder, encode_conversations, is_whole_sequence
from seqio_vocabs.objectives.chat.encoder import WeightedIds, drops_bos
from seqio_vocabs.objectives.chat.messages import ASSISTANT, Messages, calls_in, read_turns
from seqio_vocabs.objectives.spelling import remark_on_spelled
from seqio_vocabs.sources.records import Fields, look_up
from seqio_vocabs.tokenizer.markers import SpecialTokens
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# How hh-rlhf writes a conversation as one text.
_SPEAKER = re.compile(r"\n\n(Human|Assistant):")


@dataclasses.dataclass(frozen=True)
class Preference(Objective):
    """Pairs of a chosen and a rejected answer, for DPO and reward models. This is the objective "preference".

    Each example has "chosen" and "rejected", each the prompt followed by that answer, and "chosen_loss_mask" and
    "rejected_loss_mask". Both sides are truncated to the length of "targets". If either has no loss left, or the two
    no longer differ, the pair is dropped and counted. Use `PreferenceFeatureConverter` to make rows of them.

    The prompt and the answers are messages, or three plain texts. Messages go through the chat template. An answer may
    follow the prompt or repeat it, and the turns that both sides share get no loss. Plain texts are joined as they are
    and end in EOS, unless you pass a `template`. A field "system" then comes first, with a blank line after it.

    In a record without the prompt's field, the prompt depends on what the two sides are:

    - For whole conversations, it is the turns that they share.
    - For answers, it is the field "conversations" or "messages", or else "instruction", "question" or "input".
    - For two texts that begin alike, it is what they share, up to hh-rlhf's last `Assistant:` or else to the end of a
      word. With a `template`, hh-rlhf's texts are read as turns.

    `template`, `tools_field`, `template_options`, `too_long`, `float_weights` and `other_roles` are as for `Chat`.

    Args:
        prompt: The field that holds the prompt. With None, no field is read as the prompt.
        chosen: The field that holds the better answer.
        rejected: The field that holds the worse answer.

    Examples:
        >>> tokenizer = sv.Tokenizer.load(sv.tasks.DEMO_TOKENIZER)
        >>> record = {"prompt": "Kelp has", "chosen": " no roots", "rejected": " claws"}
        >>> pair = sv.Preference().encode(record, tokenizer)
        >>> tokenizer.decode(pair["chosen"][pair["chosen_loss_mask"] > 0])
        'no roots'
    """

    prompt: str | None = "prompt"
    chosen: str = "chosen"
    rejected: str = "rejected"
    _: dataclasses.KW_ONLY
    template: str | None = None
    tools_field: str | None = "tools"
    template_options: Mapping[str, Any] | None = None
    too_long: str = "truncate"
    float_weights: bool | None = None
    other_roles: Sequence[str] = ()

    def fields(self) -> Fields:
        optional: Fields = {
            name: "optional" for name in (self.prompt, self.tools_field, layouts.RECORD_OPTIONS) if name
        }
        return {self.chosen: "any", self.rejected: "any", **optional}

    def _later_fields(self) -> tuple[str, ...]:
        return layouts.later_fields_of_pairs(self.prompt)

    def fitted_to(self, records: Iterable[dict[str, Any]]) -> Self:
        if self.float_weights is not None:
            return self
        values = (look_up(record, name) for record in records for name in (self.chosen, self.rejected))
        return dataclasses.replace(self, float_weights=any(map(chat.has_float_weight, values)) or None)

    def features(self, tokenizer: Tokenizer) -> Features:
        if self._has_template(tokenizer):
            chat.check_template(tokenizer, self.template, self.template_options)
        dtype = "float32" if self.float_weights else "int32"
        masks = {f"{side}_{LOSS_MASK}": loss_mask(dtype, side) for side in SIDES}
        return {**dict.fromkeys(SIDES, Feature(length="targets")), **masks}

    def _has_template(self, tokenizer: Tokenizer) -> bool:
        return bool(self.template or tokenizer._spec.chat_template)

    def _is_sequence(self, tokenizer: Tokenizer) -> bool:
        if self.template:
            return is_whole_sequence(tokenizer, self.template)
        # Each record is either messages or plain texts. If both begin with BOS, one rule serves them. If the template
        # writes none, `encode` gives the plain texts theirs.
        return self._has_template(tokenizer) and not default_encoder(tokenizer, None).writes_bos

    def _lacks_bos(self, tokenizer: Tokenizer) -> bool:
        return drops_bos(tokenizer._spec)

    def cache_key(self, tokenizer: Tokenizer) -> dict[str, Any]:
        key = {"objective": "preference", "fields": list(self.fields()), "texts_are_messages": bool(self.template)}
        key |= (
            chat.template_key(tokenizer, self.template, self.template_options) if self._has_template(tokenizer) else {}
        )
        return key_of(self, Preference, key | always_stored(other_roles=sorted(self.other_roles)), tokenizer)

    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> Example | None:
        prompt, sides = self._prompt_and_sides(record)
        system = record.get("system") or ""
        if all(isinstance(value, str) for value in (system, prompt, *sides)) and not self.template:
            gap = "\n\n" if system and not system[-1].isspace() and not prompt[:1].isspace() else ""
            start = tokenizer._framing.document_start if self._is_sequence(tokenizer) else None
            encoded = [_joined(start, system + gap + prompt, side, tokenizer) for side in sides]
        else:
            before = [] if prompt is None else read_turns(str(self.prompt), prompt, "user")
            wholes = [layouts.with_system(whole, record) for whole in self._sides(before, self._answers(sides))]
            setting = record, self.tools_field, self.template_options, self.other_roles
            conversations = [layouts.with_setting(messages, *setting) for messages in wholes]
            encoded = encode_conversations(tokenizer, conversations, self.template, "assistant")
        example: Example = {}
        for side, (ids, weights) in zip(SIDES, encoded, strict=True):
            example |= {side: ids, f"{side}_{LOSS_MASK}": chat.as_mask(weights, self.float_weights)}
        is_tie = np.array_equal(*(example[side] for side in SIDES))
        return example if all(weights.any() for _, weights in encoded) and not is_tie else None

    def _answers(self, sides: list[Any]) -> list[Messages]:
        return [
            read_turns(name, side, ASSISTANT) for name, side in zip((self.chosen, self.rejected), sides, strict=True)
        ]

    def _prompt_and_sides(self, record: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The prompt is None where the sides are whole conversations."""
        prompt, sides = record.get(self.prompt or ""), [record[self.chosen], record[self.rejected]]
        if prompt is not None or any(turn["role"] == "user" for answer in self._answers(sides) for turn in answer):
            return prompt, sides
        prompt = layouts.other_prompt_of_pair(record)
        if not all(isinstance(side, str) for side in sides):
            return prompt, sides
        shared = sides[0][: shared_length(*sides)]
        if prompt is not None and not (isinstance(prompt, str) and prompt in shared):
            return prompt, sides
        if self.template and _SPEAKER.match(shared):
            return None, list(map(_transcript, sides))
        # The answers may begin alike too. So the prompt ends at the last cue for one, or else with a whole word.
        cues = [found.end() for found in _SPEAKER.finditer(shared) if found[1] == "Assistant"]
        spaces = [found.start() for found in re.finditer(r"\s+", shared)]
        end = len(prompt) if prompt and shared.startswith(prompt) else (cues or spaces or [len(shared)])[-1]
        return (shared[:end], [side[end:] for side in sides]) if end else (None, sides)

    def _sides(self, prompt: Messages, answers: list[Messages]) -> list[Messages]:
        """Both conversations, whole. A side may follow the prompt or repeat it, as datasets differ in that."""
        if not prompt:
            return self._after_shared_turns(answers, 1)
        merged = [self._merged(prompt, answer) for answer in answers]
        if all(merged):
            return self._after_shared_turns([whole for whole, _ in filter(None, merged)], merged[0][1])  # type: ignore[index]
        # If one side repeats the prompt with turns before it, the other follows those too.
        prompt = next((whole[:end] for whole, end in filter(None, merged)), prompt)
        rests = [found[0][found[1] :] if found else answer for found, answer in zip(merged, answers, strict=True)]
        return [layouts.without_loss(prompt) + rest for rest in rests]

    def _merged(self, prompt: Messages, answer: Messages) -> tuple[Messages, int] | None:
        """The whole conversation and where the prompt ends in it, or None if the answer only follows the prompt."""
        system = prompt[:1] if prompt[0]["role"] == "system" != answer[0]["role"] else []
        asked, said = _said(prompt[len(system) :]), _said(answer[:-1])
        starts = [at for at in range(len(said)) if asked and said[at : at + len(asked)] == asked]
        if answer[0]["role"] == ASSISTANT and 0 not in starts:
            if starts:
                raise BadRecordError(
                    f'an answer has the same question as "{self.prompt}" again, so it is unclear whether it follows '
                    "that prompt or includes it.",
                    "For whole conversations, pass prompt=None.",
                )
            return None
        if starts:
            return system + answer, len(system) + starts[0] + len(asked)
        for overlap in range(len(asked), 0, -1):
            if asked[-overlap:] == said[:overlap]:
                return prompt + answer[overlap:], len(prompt)
        if prompt[-1]["role"] not in ("system", ASSISTANT) or answer[0]["role"] == "system":
            raise BadRecordError(
                f'"{self.prompt}" differs from the prompt inside the answers.',
                "Keep the prompt in only one of the two places.",
            )
        return prompt + answer, len(prompt)

    def _after_shared_turns(self, sides: list[Messages], at_least: int) -> list[Messages]:
        shared = shared_length(*(_said(side[:-1]) for side in sides))
        if shared < at_least:
            raise BadRecordError(
                "there is no prompt that both answers share.",
                "Give the record a prompt, or begin both answers with the same turns.",
            )
        return [layouts.without_loss(side[:shared]) + side[shared:] for side in sides]


def _transcript(text: str) -> Messages:
    _, *parts = _SPEAKER.split(text)
    roles = ["user" if speaker == "Human" else ASSISTANT for speaker in parts[::2]]
    return [{"role": role, "content": said.removeprefix(" ")} for role, said in zip(roles, parts[1::2], strict=True)]


def _said(messages: Messages) -> list[Any]:
    """What makes two messages the same turn. Keys such as an id or a time may differ between the sides."""
    return [
        (message["role"], message.get("content"), message.get("reasoning_content"), list(calls_in([message])))
        for message in messages
    ]


def _joined(start: int | None, prompt: str, answer: str, tokenizer: Tokenizer) -> WeightedIds:
    """One text, as the model will see it. A token that lies across the seam counts as the answer's."""
    if not tokenizer.parses_special_tokens:
        spelled = tokenizer._tables.shared(SpecialTokens).any.findall(prompt + answer)
        remark_on_spelled(marker for marker in spelled if marker not in tokenizer.kept_markers)
    beginning, whole = tokenizer.encode_many([prompt, prompt + answer])
    if start is not None:
        beginning, whole = [start, *beginning], [start, *whole]
    ids = np.array([*whole, eos_of(tokenizer)], np.int32)
    return ids, (np.arange(len(ids)) >= shared_length(beginning, whole)).astype(np.float32)
