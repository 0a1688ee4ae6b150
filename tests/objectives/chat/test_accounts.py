"""Random records in every layout, under every sample template: each of their words is in the ids or is counted."""

import itertools
import json
import random
import re

import pytest

import seqio_vocabs as sv
from seqio_vocabs.objectives.encoding import record_of
from seqio_vocabs.sources import remarks
from seqio_vocabs.sources.selection import ORIGIN, Selection
from tests import samples

pytestmark = pytest.mark.xdist_group("smollm2")
WORD = re.compile(r"Wq\d+q")


class Records:
    """Each string has one word of its own."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count()

    def word(self):
        return f"Wq{next(self.numbers)}q"

    def text(self):
        return self.random.choice(["{}", " {} \n", 'the "{}"\nkelp', "海藻 {}", "<b>{}</b>"]).format(self.word())

    def maybe(self, share, **makers):
        return {key: make() for key, make in makers.items() if self.random.random() < share}

    def content(self):
        if self.random.random() < 0.75:
            return self.text()
        forms = [("text", "text")] * 4 + [("text", "value"), ("input_text", "text"), ("document", "data")]
        return [
            {"type": kind, key: self.text()} for kind, key in self.random.choices(forms, k=self.random.randint(1, 2))
        ]

    def function(self):
        return {"name": self.word(), "arguments": {"port": self.text()}}

    def answer(self):
        message = {"role": self.random.choice(["assistant", "Assistant"]), "content": self.content()}
        match self.random.randrange(8):
            case 0:
                message["content"] = f"<think>\n{self.word()}\n</think>\n\n{self.word()}"
            case 1:
                message[self.random.choice(["reasoning_content", "thinking", "reasoning"])] = self.text()
            case 2:
                message["content"] = [
                    {"type": "thinking", "thinking": self.text()},
                    {"type": "text", "text": self.text()},
                ]
        return message | self.maybe(0.1, name=self.word)

    def call(self):
        """A call and its result, as OpenAI or Anthropic writes them."""
        function, id = self.function(), "abcdefghi"
        if self.random.random() < 0.3:
            use = {"type": "tool_use", "id": id, "name": function["name"], "input": function["arguments"]}
            return [
                {"role": "assistant", "content": [{"type": "text", "text": self.text()}, use]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": self.text()}]},
            ]
        if self.random.random() < 0.5:
            function["arguments"] = json.dumps(function["arguments"])
        calls = [{"id": id, "type": "function", "function": function}]
        return [
            {"role": "assistant", "tool_calls": calls, **self.maybe(0.6, content=self.text)},
            {"role": "tool", "tool_call_id": id, "name": function["name"], "content": self.content()},
        ]

    def prompt(self):
        messages = [{"role": "system", "content": self.content()}] if self.random.random() < 0.3 else []
        for _ in range(self.random.randrange(3)):
            messages.append({"role": "user", "content": self.content()})
            messages += self.call() if self.random.random() < 0.25 else []
            messages.append(self.answer())
        return [*messages, {"role": self.random.choice(["user", "USER"]), "content": self.content()}]

    def sharegpt(self, count):
        return [{"from": speaker, "value": self.text()} for speaker in (["human", "gpt"] * 2)[:count]]

    def tools(self):
        port = {"type": "string", "description": self.text()}
        parameters = {"type": "object", "properties": {"port": port}, "required": ["port"]}
        return [
            {
                "type": "function",
                "function": {"name": self.word(), "description": self.text(), "parameters": parameters},
            }
        ]

    def in_each_layout(self):
        def pair():
            return {"chosen": self.answer(), "rejected": [self.answer()]}

        shared, transcript = self.prompt(), f"\n\nHuman: {self.word()}\n\nAssistant: "
        layouts = [
            (sv.Chat, {"messages": [*self.prompt(), self.answer()]}),
            (sv.Chat, {"messages": json.dumps([*self.prompt(), self.answer()])}),
            (sv.Chat, {"conversations": self.sharegpt(4)}),
            (sv.Chat, {"prompt": self.prompt(), "completion": self.text()}),
            (sv.Chat, {"instruction": self.text(), "input": self.text(), "output": self.text()}),
            (sv.Prompts, {"messages": [*self.prompt(), self.answer()]}),
            (sv.Prompts, {"prompt": self.text()}),
            (sv.Preference, {"prompt": self.prompt(), **pair()}),
            (sv.Preference, {"conversations": self.sharegpt(3), **pair()}),
            (sv.Preference, {side: [*shared, self.answer()] for side in ("chosen", "rejected")}),
            (sv.Preference, {side: transcript + self.word() for side in ("chosen", "rejected")}),
        ]
        return [(kind, record | self.maybe(0.25, system=self.text, tools=self.tools)) for kind, record in layouts]


def words_of(objective, record, tokenizer):
    """The words in the ids, and those that are counted as left out."""
    selection = Selection(objective.fields(), needs_origin=True, later_fields=objective._later_fields())
    row = dict(zip([*selection.fields, ORIGIN], selection.row_of(record, {}, b""), strict=True))
    with remarks.collecting() as collected:
        made = objective.encode(record_of(row, selection.fields), tokenizer)
    examples = made if isinstance(made, list) else [made]
    names = [name for name, feature in objective.features(tokenizer).items() if feature.holds_ids]
    text = " ".join(tokenizer.decode(one[name], truncate_at_eos=False) for one in examples for name in names)
    counted = " ".join(remark.text for remark in collected.by_record.get(0, ()) if remark.kind.startswith("left_out"))
    return set(WORD.findall(text)), set(WORD.findall(counted))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("seed", range(3))
def test_each_word_is_in_the_ids_or_in_the_counts(seed):
    tokenizer = sv.Tokenizer.load(samples.path("smollm2")).parsing(False)
    used = refused = left_out = 0
    for name, template in samples.chat_templates().items():
        for kind, record in Records(f"{seed} {name}").in_each_layout():
            try:
                in_ids, counted = words_of(kind(template=template), record, tokenizer)
            except sv.BadRecordError:
                refused += 1
                continue
            assert in_ids | counted == set(WORD.findall(json.dumps(record))), (name, record)
            # A word of a prompt may be in the ids of one side, or of the prompt, and be left out of the other.
            assert kind is not sv.Chat or not in_ids & counted, (name, record)
            used, left_out = used + 1, left_out + len(counted)
    print(f"{used} records used, {refused} refused, {left_out} words left out")
    assert used > 2 * refused and left_out > 100, (used, refused, left_out)
