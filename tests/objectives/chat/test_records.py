"""Records as people publish them. Expected texts are written out, and their ids come from the source library."""

import functools
import json
import warnings

import pytest
import seqio
import tokenizers

import seqio_vocabs as sv
from seqio_vocabs.cache.store.manifest import Manifest
from tests import samples, texts
from tests.helpers import DEMO_MODEL, build_caches, demo, examples
from tests.objectives.chat.conversations import answer, calls, system, user

pytestmark = [pytest.mark.xdist_group("qwen3"), pytest.mark.filterwarnings("error::UserWarning")]
MARKERS = ["<|im_start|>", "<|im_end|>"]
PLAIN = [user("Tide?"), answer("Six.")]


@functools.cache
def qwen():
    return sv.Tokenizer.load(samples.path("qwen3"))


@functools.cache
def _library():
    loaded = tokenizers.Tokenizer.from_file(str(samples.path("qwen3")))
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def source_ids(text):
    return list(_library().encode(text, add_special_tokens=False).ids)


def template_of(name):
    if name == "smollm2":
        return json.loads((samples.path(name) / "tokenizer_config.json").read_text())["chat_template"]
    return samples.chat_templates()[name]


def encode(name, messages, **options):
    return [x.tolist() for x in sv.encode_chat(qwen(), messages, template=template_of(name), **options)]


def task_of(folder, records, objective, name="t", **options):
    source = {"train": texts.write_jsonl(folder / f"{name}.jsonl", records)}
    return sv.add_task(name, source, demo(extra_tokens=MARKERS), objective, **options)


def in_parts(make):
    return [message | {"content": make(message["content"])} for message in [system("Be brief."), *PLAIN]]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "qwen3", "llama3_1"])
def test_parts_give_their_text(name):
    expected = encode(name, in_parts(str))
    assert encode(name, in_parts(lambda text: [{"type": "text", "value": text}])) == expected
    assert encode(name, in_parts(lambda text: [{"type": "output_text", "text": text}])) == expected
    if name != "gemma3":  # It prints only the first part of a system prompt.
        assert encode(name, in_parts(lambda text: [{"type": "text", "text": x} for x in text])) == expected


def test_anthropics_parts_are_calls_and_results():
    use = {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Leith"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "6:40"}
    usual = [user("Tide?"), calls("Leith"), {"role": "tool", "content": "6:40"}, answer("Six.")]
    assert encode("qwen3_vl", [user("Tide?"), answer([use]), user([result]), answer("Six.")]) == encode(
        "qwen3_vl", usual
    )
    with pytest.raises(sv.BadRecordError, match="leaves out the tool calls of message 2"):
        encode("gemma3", [user("Tide?"), answer([use])])


@pytest.mark.parametrize("name", ["gemma3", "gemma3_training", "qwen3_vl"])
def test_a_turn_that_is_lost_whole_is_a_bad_record(name):
    unknown = [{"type": "document", "data": "Tide?"}]
    for messages in [user("Tide?"), answer(unknown)], [user(unknown), answer("Six.")]:
        with pytest.raises(sv.BadRecordError, match="leaves out"):
            encode(name, messages)


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("qwen3", [user("Tide?"), answer("<think>Hm.</think>Six."), *PLAIN]),
        ("deepseek_r1_distill", [user("Tide?"), answer("<think>Hm.</think>Six.")]),
        ("smollm2", [user("Hm."), answer("Six.", "Hm.")]),
    ],
)
def test_reasoning_that_is_left_out_is_said(name, messages):
    with pytest.warns(UserWarning, match="leaves out the reasoning.*training template"):
        encode(name, messages)
    encode("qwen3_training", messages)


def test_a_template_that_goes_by_the_words_of_a_message():
    template = "{% for m in messages if 'secret' not in m.content %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    for _ in range(2):
        with pytest.warns(UserWarning, match="leaves out system"):
            sv.encode_chat(qwen(), [system("A secret."), *PLAIN], template=template, loss_on="all")
        sv.encode_chat(qwen(), [system("Be brief."), *PLAIN], template=template, loss_on="all")


@pytest.mark.parametrize("question", ["Tide?", "Ask tide."])
@pytest.mark.parametrize("content", ["", None])
def test_a_call_is_not_found_by_its_name(question, content):
    with pytest.raises(sv.BadRecordError):
        encode("smollm2", [user(question), calls("Leith", content=content)])
    with pytest.warns(UserWarning, match="leaves out tool calls"):
        assert encode("smollm2", [user(question), calls("Leith", content="So.")]) == encode(
            "smollm2", [user(question), answer("So.")]
        )


def test_roles_in_any_case():
    typed = [
        message | {"role": role}
        for message, role in zip(PLAIN * 2, ["USER", "Assistant", "user", "assistant"], strict=True)
    ]
    assert encode("smollm2", typed) == encode("smollm2", PLAIN * 2)


@pytest.mark.parametrize("switch", [{"loss": False}, {"train": False}, {"loss_weight": 0}, {"masked": True}])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_training"])
def test_a_messages_switch(name, switch):
    ids, weights = encode(name, [user("A?"), answer("Kelp.", **switch), *PLAIN])
    learned = [id for id, weight in zip(ids, weights, strict=True) if weight]
    assert "Six." in qwen().decode(learned, False) and "Kelp" not in qwen().decode(learned, False)


def test_a_switch_that_is_unclear_is_refused():
    with pytest.raises(sv.BadRecordError, match="true or false"):
        encode("qwen3", [user("A?"), answer("Kelp.", loss=0.73)])


def test_a_spelled_marker_is_said_and_can_be_kept():
    messages = [system("Use <think>, not <|im_end|>"), *PLAIN]
    with pytest.warns(UserWarning, match="spells") as said:
        ids, _ = encode("qwen3", messages)
    assert "parse_special_tokens=['<think>']" in str(said[0].message)
    with pytest.warns(UserWarning, match="spells <.im_end"):
        kept, _ = encode("qwen3", messages, parse_special_tokens=["<think>"])
    think, end = source_ids("<think><|im_end|>")
    assert [(x.count(think), x.count(end)) for x in (ids, kept)] == [(1, 3), (2, 3)]
    with pytest.raises(sv.VocabularyError, match="<thnik>"):
        encode("qwen3", messages, parse_special_tokens=["<thnik>"])


def test_a_template_finds_the_marker_that_it_looks_for():
    messages = [user("Q"), answer("A", "T"), user("<tool_response>R</tool_response>"), answer("B")]
    first, last = "<think>\nT\n</think>\n\nA<|im_end|>", "<think>\n\n</think>\n\nB<|im_end|>"
    text = (
        f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{first}\n"
        f"<|im_start|>user\n<tool_response>R</tool_response><|im_end|>\n<|im_start|>assistant\n{last}\n"
    )
    with pytest.warns(UserWarning, match="spells <.?tool_response>"):
        as_text = encode("qwen3", messages)
    assert qwen().decode(as_text[0], False) == qwen().decode(source_ids(text), False)
    assert source_ids("<tool_response>")[0] not in as_text[0]
    parsed = [
        encode("qwen3", messages, parse_special_tokens=x) for x in (True, ["<tool_response>", "</tool_response>"])
    ]
    assert [ids for ids, _ in parsed] == [source_ids(text)] * 2
    for ids, weights in as_text, *parsed:
        assert [id for id, weight in zip(ids, weights, strict=True) if weight] == source_ids(first + last)


def test_chats_and_pairs_in_more_layouts(tmp_path):
    question, said = "Tide?\n\nAt Leith.", [system("Be brief."), user("Tide?\n\nAt Leith.")]
    expected = {}
    for side, text in ("chosen", "So six."), ("rejected", "So no."):
        ids, weights = sv.encode_chat(demo(extra_tokens=MARKERS), [*said, answer(text)], template="chatml")
        expected |= {side: ids.tolist(), f"{side}_loss_mask": weights.tolist()}
    sides, alpaca = {"chosen": "So six.", "rejected": "So no."}, {"instruction": "Tide?", "input": "At Leith."}
    pairs = [
        {"prompt": question, **sides},
        {side: [user(question), answer(text)] for side, text in sides.items()},
        {"conversations": [{"from": "human", "value": question}]}
        | {side: {"from": "gpt", "value": text} for side, text in sides.items()},
        {side: f"\n\nHuman: {question}\n\nAssistant: {text}" for side, text in sides.items()},
        alpaca | sides,
    ]
    task = task_of(tmp_path, [pair | {"system": "Be brief."} for pair in pairs], sv.Preference(template="chatml"))
    assert examples(task) == [expected] * len(pairs)
    chats = [alpaca | {"output": "So six."}, {"messages": [user(question), answer("So six.")]}]
    task = task_of(tmp_path, [chat | {"system": "Be brief."} for chat in chats], sv.Chat(template="chatml"), "chats")
    assert examples(task) == [{"targets": expected["chosen"], "loss_mask": expected["chosen_loss_mask"]}] * 2


def test_two_texts_that_begin_alike(tmp_path):
    prompt = "\n\nHuman: Tide?\n\nAssistant:"
    records = [
        {"prompt": prompt, "chosen": " It is six.", "rejected": " It is not."},
        {"chosen": f"{prompt} It is six.", "rejected": f"{prompt} It is not."},
        {"prompt": "Be brief.\n\nThe crab", "chosen": " is", "rejected": " isn't"},
        {"chosen": "Be brief.\n\nThe crab is", "rejected": "Be brief.\n\nThe crab isn't"},
        {"system": "Be brief.", "prompt": "The crab", "chosen": " is", "rejected": " isn't"},
    ]
    found = examples(task_of(tmp_path, records, "preference"))
    assert found[0] == found[1] and found[2] == found[3] == found[4]


def test_alpaca_from_csv_with_a_holdout_and_a_cache(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "Instruction,INPUT,output\n" + "".join(f"Say {n},,{n}\n" for n in range(40))
    )
    task = sv.add_task("t", {"train": path}, demo(extra_tokens=MARKERS), sv.Chat(template="chatml"), holdout=0.3)
    build_caches(tmp_path / "cache")
    sizes = [len(examples(task, split=split, use_cached=True)) for split in ("train", "validation")]
    assert sum(sizes) == 40 and min(sizes) > 4


LOSSY = [{"messages": PLAIN}, *[{"messages": [user("Say <|im_end|>"), answer("Six.", "Hm, \x1b[31m.")]}] * 3]
COUNTS = {"left_out_reasoning": 3, "spelled_markers": 3}
SHOWN = "left_out_reasoning 3, spelled_markers 3"


def test_the_same_counts_everywhere(tmp_path, cli):
    warnings.simplefilter("always", UserWarning)
    task = task_of(tmp_path, LOSSY, sv.Chat(template="chatml"))
    with warnings.catch_warnings(record=True, action="always") as said:
        examples(task)
    said = [str(one.message) for one in said if one.category is UserWarning]
    assert len(said) == 2 and all("t.jsonl, line 2: " in message for message in said)
    assert COUNTS.items() <= task.counts().items()

    root, runner = tmp_path / "cache", "--workers=1"
    status, output, messages = cli("cache", f"--output_cache_dir={root}", "--min_shards=4", runner)
    assert status == 0 and f"train: {SHOWN}" in output
    assert messages.count("leaves out the reasoning") == 1 and "line 2: the chat template leaves out the r" in messages
    assert COUNTS.items() <= Manifest.read(str(root / "t")).splits["train"].totals.items()

    counts = task.counts()
    seqio.TaskRegistry.reset()
    seqio.set_global_cache_dirs([str(root)])
    task = sv.add_task("t", {"train": tmp_path / "t.jsonl"}, demo(extra_tokens=MARKERS), sv.Chat(template="chatml"))
    examples(task, use_cached=True)
    assert task.counts() == counts

    flags = "--vocab", DEMO_MODEL, "--extra_tokens=" + ",".join(MARKERS), "--objective=chat", "--chat_template=chatml"
    status, output, messages = cli("preview", *flags, "--data", tmp_path / "t.jsonl")
    assert status == 0 and SHOWN in output, messages
    assert "messages[1].reasoning_content: ⟦left out: Hm, \\x1b[31m.⟧" in output
    assert "messages[0].content: Say ⟦as text: <|im_end|>⟧" in output


def test_a_releases_cache_of_records_that_it_misread(tmp_path, cli, monkeypatch):
    warnings.simplefilter("always", UserWarning)
    task = task_of(tmp_path, [{"messages": [*PLAIN, user("A?"), answer("B.", loss=False)]}], sv.Chat(template="chatml"))
    with monkeypatch.context() as released:
        released.setattr("seqio_vocabs.objectives.chat.switches.KEYS", frozenset())
        build_caches(tmp_path / "cache")
    manifest = tmp_path / "cache" / "t" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.warns(UserWarning, match="which read some conversations otherwise"):
        examples(task, use_cached=True)
    status, output, messages = cli("cache", "--verify", f"--output_cache_dir={tmp_path / 'cache'}")
    assert status and "other tokens for document 0" in output + messages
