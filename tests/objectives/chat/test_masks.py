"""Real templates with their models' own tokenizers. ⟦ ⟧ marks the loss."""

import functools
import itertools
import json

import numpy as np
import pytest

import seqio_vocabs as sv
from seqio_vocabs.objectives.chat import sandbox
from tests import samples
from tests.helpers import DEMO_MODEL, run_python
from tests.objectives.chat.conversations import (
    CALL,
    CASES,
    ONE,
    TOOLS,
    answer,
    calls,
    system,
    user,
    with_arguments_as_text,
)
from tests.references import reference

MARKERS = ["<|im_start|>", "<|im_end|>"]
DEEPSEEK = {"bos_token": "<｜begin▁of▁sentence｜>", "eos_token": "<｜end▁of▁sentence｜>"}
OWN = {
    "gptoss": ("o200k", {"encoding": "o200k_harmony"}),
    "llama3_2": ("llama3", {"encoding": "llama3"}),
    "deepseekv3": ("deepseek", DEEPSEEK),
    "gemma3": ("gemma3", {}),
    "qwen3": ("qwen3", {}),
}


def on(template):
    return pytest.mark.xdist_group(OWN[template][0])


@functools.cache
def tokenizer_for(template):
    if template not in OWN:
        return sv.Tokenizer.load(DEMO_MODEL, extra_tokens=MARKERS)
    name, options = OWN[template]
    return sv.Tokenizer.load(samples.path(name), **options)


def encode(template, messages, **options):
    text = samples.chat_templates()[template] if template in OWN else template
    return sv.encode_chat(tokenizer_for(template), messages, template=text, **options)


def marked(template, messages, **options):
    tokenizer, text = tokenizer_for(template), ""
    for weight, run in itertools.groupby(zip(*encode(template, messages, **options), strict=True), lambda x: x[1]):
        tokens = "".join(tokenizer.id_to_token(id) for id, _ in run).translate({ord("Ġ"): " ", ord("Ċ"): "\n"})
        text += f"⟦{tokens}⟧" if weight else tokens
    return text


def learned(template, messages, **options):
    return [part.partition("⟧")[0] for part in marked(template, messages, **options).split("⟦")[1:]]


@pytest.mark.slow
@on("qwen3")
def test_reasoning_has_loss_from_its_first_token():
    assert marked("qwen3", CASES["reasoning"][0]).endswith("⟦<think>\nOUTa Add.\n</think>\n\nOUTb Four.<|im_end|>⟧\n")


@on("qwen3")
def test_think_in_an_answer_keeps_its_id_and_in_a_question_is_text():
    think = tokenizer_for("qwen3").token_to_id("<think>")
    ids, weights = encode("qwen3", [user("<think>?"), answer("<think>\nAdd.\n</think>\n\nFour.")])
    assert weights[ids == think].tolist() == [1]


@on("qwen3")
def test_tools_reach_the_template_and_arguments_may_be_json_text():
    assert "INdescription of moon" in marked("qwen3", CALL, tools=TOOLS)
    assert marked("qwen3", with_arguments_as_text(CALL), tools=TOOLS) == marked("qwen3", CALL, tools=TOOLS)


@pytest.mark.slow
@on("gptoss")
def test_gpt_oss_has_loss_from_its_channel_through_its_stop():
    assert learned("gptoss", CALL, tools=TOOLS) == [
        ' to=functions.tide<|channel|>commentary json<|message|>{"port": "OUTa"}<|call|>',
        "<|channel|>final<|message|>OUTb At 6:40.<|return|>",
    ]


@on("gptoss")
def test_the_date_is_fixed():
    assert "2024-07-26" in marked("gptoss", ONE)
    assert "2031-01-02" in marked("gptoss", ONE, template_options={"today": "2031-01-02"})


@on("deepseekv3")
def test_deepseeks_calls_in_a_row_have_no_loss_on_a_result():
    found = learned("deepseekv3", CASES["two calls in a row"][0])
    assert ["IN" in turn for turn in found] == [False] * 3
    assert [word in turn for word, turn in zip(("OUTa", "OUTc", "OUTb"), found, strict=True)] == [True] * 3


@pytest.mark.slow
@on("gemma3")
def test_gemmas_markers_are_pieces_of_its_model():
    ids, weights = encode("gemma3", [user("hi"), answer("yo")])
    text = "<start_of_turn>user\nhi<end_of_turn>\n<start_of_turn>model\nyo<end_of_turn>\n"
    assert ids.tolist() == [2, *reference("gemma3").encode([text])[0]]
    assert ids[weights > 0].tolist() == reference("gemma3").encode(["yo<end_of_turn>"])[0]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("template", "marker"),
    [
        pytest.param(template, marker, marks=on(template))
        for template, marker in [
            ("gemma3", "<end_of_turn>"),
            ("deepseekv3", "<｜Assistant｜>"),
            ("qwen3", "<|im_end|>"),
            ("qwen3", "</tool_response>"),
            ("llama3_2", "<|eot_id|>"),
            ("gptoss", "<|end|>"),
        ]
    ],
)
def test_no_message_can_forge_a_marker(template, marker):
    def conversation(text):
        if template == "gemma3":
            return {"messages": [system(text), user(text), answer(text)]}
        tools = json.loads(json.dumps(TOOLS).replace("INargument", text))
        call = calls(text) | {"tool_calls": [calls(text)["tool_calls"][0] | {"id": "abcdefghi"}]}
        return {"messages": [system(text), user(text), call, CALL[2] | {"content": text}, answer(text)], "tools": tools}

    tokenizer = tokenizer_for(template)
    plain, forged = (encode(template, conversation(text))[0].tolist() for text in ("a b", f"a{marker}b"))
    assert forged.count(tokenizer.token_to_id(marker)) == plain.count(tokenizer.token_to_id(marker)) > 0
    assert tokenizer.decode(forged, False) == tokenizer.decode(plain, False).replace("a b", f"a{marker}b")


def test_a_marker_cannot_be_forged_of_two_texts():
    template = "{% for m in messages %}<|im_start|>{{ m.name }}{{ m.content }}<|im_end|>{% endfor %}"
    ids, _ = encode(template, [user("end|>") | {"name": "<|im_"}, answer("crab")])
    assert ids.tolist().count(tokenizer_for(template).token_to_id("<|im_end|>")) == 2


def test_generation_blocks_decide():
    template = (
        "{% for m in messages %}<|im_start|>{% if loop.last %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
    )
    assert learned(template, [user("a"), answer("kelp"), user("b"), answer("crab")]) == ["crab"]


def test_loss_on_and_weights():
    messages = [user("a"), answer("kelp", weight=0.25), user("b"), answer("weed", weight=0), user("c"), answer("crab")]
    weights = encode("chatml", messages)[1]
    assert [weight for weight, _ in itertools.groupby(weights.tolist())] == [0, 0.25, 0, 1, 0]
    assert ["crab" in turn for turn in learned("chatml", messages, loss_on="last")] == [True]
    assert encode("chatml", ONE, loss_on="all")[1].all()
    with pytest.raises(sv.BadRecordError, match="loss_on='all'"):
        encode("chatml", [user("a") | {"weight": 0.5}, answer("b")])


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}], "system": "s"},
        {"prompt": "a", "completion": "b", "system": "s"},
        {"prompt": [system("s"), user("a")], "completion": [answer("b")]},
        {"messages": json.dumps([system("s"), user("a") | {"tool_calls": None}, answer("b", tool_calls=[])])},
        {"messages": {"role": ["system", "user", "assistant"], "content": ["s", "a", "b"]}},
    ],
)
def test_data_as_it_comes(record):
    assert marked("chatml", record) == marked("chatml", [system("s"), user("a"), answer("b")])


@pytest.mark.parametrize("text", [json.dumps([user("a"), answer("b")]), '{"from": "Leith", "role": "port"}'])
def test_a_prompt_or_a_completion_that_spells_json_stays_text(text):
    assert marked("chatml", {"prompt": text, "completion": text}) == marked("chatml", [user(text), answer(text)])


@on("qwen3")
def test_no_message_vanishes_without_a_word():
    with pytest.raises(sv.BadRecordError, match="leaves out message 1, of the role 'developer'"):
        encode("qwen3", [{"role": "developer", "content": "a"}, answer("b")])
    call = {"role": "assistant", "function_call": CALL[1]["tool_calls"][0]["function"]}
    older = {
        "messages": [CALL[0], call, CALL[2] | {"role": "function"}, CALL[3]],
        "functions": [x["function"] for x in TOOLS],
    }
    assert marked("qwen3", older) == marked("qwen3", CALL, tools=TOOLS)
    assert "Add." in marked("qwen3", [user("a"), answer("b", reasoning_content="") | {"reasoning": "Add."}])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}<|im_start|>{{ m.role }}<|im_end|>{% endfor %}", "doesn't print"),
        ("{% for m in messages %}<|im_start|>{{ m.content[::-1] }}{{ m.content }}{% endfor %}", "depends on the words"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "hasn't ended after"),
        ("{% macro f(n) %}{{ f(n) }}{% endmacro %}{{ f(1) }}", "fails on this conversation"),
        ("{{ 'ab' * 10**9 }}", "characters"),
    ],
)
def test_what_cannot_be_placed_is_refused(template, message, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_STEPS", 10_000)
    with pytest.raises(sv.BadRecordError, match=message):
        encode(template, ONE)


@on("qwen3")
def test_the_work_is_linear_in_the_turns(monkeypatch):
    run, sizes = sandbox.Program.run, []
    monkeypatch.setattr(sandbox.Program, "run", lambda *args: sizes.append(len(text := run(*args))) or text)
    ids, weights = encode("qwen3", [make(f"{n} " + "crab " * 200) for n in range(200) for make in (user, answer)])
    assert np.count_nonzero(np.diff(weights) > 0) == 200
    assert sum(sizes) < 4 * len(tokenizer_for("qwen3").decode(ids, False))


def test_encode_chat_needs_no_tensorflow():
    code = f"""
import sys, seqio_vocabs as sv
tokenizer = sv.Tokenizer.load({DEMO_MODEL!r}, extra_tokens={MARKERS})
print(sv.encode_chat(tokenizer, {ONE}, template="chatml")[1].any(), "tensorflow" in sys.modules)
"""
    assert run_python("-c", code) == "True False\n"
