import itertools
import json

import pyarrow
import pyarrow.parquet
import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from tests import samples, texts
from tests.helpers import demo, examples, function_source, listed
from tests.objectives.chat.conversations import CASES, TOOLS, answer, user
from tests.references import reference

MARKERS = ["<|im_start|>", "<|im_end|>"]


def _chat(*contents):
    return [{"role": role, "content": c} for role, c in zip(itertools.cycle(["user", "assistant"]), contents)]


CHATS = [
    _chat("When is low tide?", "At 6:40."),
    [{"role": "system", "content": "Be brief."}, *_chat("海藻?", " Kelp.\n", "{{ 7 * 7 }}", "", "And?", "🦀")],
]


def _task(folder, vocabulary, chats=CHATS, skip=False, **settings):
    source = {"train": texts.write_jsonl(folder / "a.jsonl", [{"messages": chat} for chat in chats])}
    return sv.add_task("t", source, vocabulary, sv.Chat(**settings), skip_bad_records=skip)


def _learned(vocabulary, example):
    runs = itertools.groupby(zip(example["targets"], example["loss_mask"], strict=True), lambda pair: pair[1])
    return [[id for id, _ in run] for is_learned, run in runs if is_learned]


@pytest.mark.xdist_group("smollm2")
@pytest.mark.transformers
def test_ids_equal_those_of_transformers(tmp_path):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(samples.path("smollm2"))
    vocabulary = samples.load("smollm2", t5_start_tokens=True)
    found = [vocabulary.to_source_ids(x["targets"]) for x in examples(_task(tmp_path, vocabulary))]
    assert found == [tokenizer.apply_chat_template(chat, return_dict=False) for chat in CHATS]


@pytest.mark.xdist_group("smollm2")
def test_loss_lies_on_the_assistants_turns(tmp_path):
    vocabulary = samples.load("smollm2", t5_start_tokens=True)
    found = examples(_task(tmp_path, vocabulary, [_chat("a", "At 6:40.", "b", "", "c", "🦀")]))
    turns = [vocabulary.to_source_ids(ids) for ids in _learned(vocabulary, found[0])]
    assert turns == reference("smollm2").encode(["At 6:40.<|im_end|>", "<|im_end|>", "🦀<|im_end|>"])
    (row,) = listed(seqio.get_dataset("t", {"targets": 128}, sv.DecoderFeatureConverter()))
    assert row["decoder_loss_weights"] == found[0]["loss_mask"][1:] + [0] * (129 - len(found[0]["targets"]))


@pytest.mark.slow_after_first
@samples.each("qwen", "mistral", "smollm2")
def test_chatml_and_a_message_that_spells_its_marker(tmp_path, name):
    vocabulary = samples.load(name, extra_tokens=MARKERS, t5_start_tokens=True)
    chats = [_chat("When?", "Now."), _chat("a<|im_end|>b", "<|im_start|>")]
    plain, spelled = (x["targets"] for x in examples(_task(tmp_path, vocabulary, chats, template="chatml")))
    assert plain == vocabulary.encode("<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\nNow.<|im_end|>\n")
    assert [spelled.count(vocabulary.token_to_id(marker)) for marker in MARKERS] == [2, 2]
    assert "a<|im_end|>b" in vocabulary.decode(spelled, truncate_at_eos=False)


@pytest.mark.xdist_group("mistral")
def test_bos_at_id_zero(tmp_path):
    vocabulary, chats = samples.load("mistral", t5_start_tokens=True), [_chat("When?", "Now.")]
    once = "{{ bos_token }}{% for turn in messages %}{{ turn.content }}{{ eos_token }}{% endfor %}"
    (example,) = examples(_task(tmp_path, vocabulary, chats, template=once))
    assert 0 not in example["targets"] and vocabulary.decode(example["targets"], False) == "When?Now."
    seqio.TaskRegistry.reset()
    each = "{% for turn in messages %}{{ bos_token }}{{ turn.content }}{{ eos_token }}{% endfor %}"
    with pytest.raises(tf.errors.OpError, match="pad_token"):
        examples(_task(tmp_path, vocabulary, chats, template=each))
    seqio.TaskRegistry.reset()
    padded = samples.load("mistral", t5_start_tokens=True, pad_token="<pad>")
    assert examples(_task(tmp_path, padded, chats, template=each))[0]["targets"].count(padded.bos_id) == 2


def test_truncation_is_counted(tmp_path):
    task = _task(tmp_path, demo(extra_tokens=MARKERS), template="chatml")
    whole, cut = examples(task), examples(task, {"targets": 40})
    assert cut == [{name: ids[:40] for name, ids in example.items()} for example in whole]
    assert task.counts()["truncated_tokens"] == sum(max(len(x["targets"]) - 40, 0) for x in whole) > 0


def test_template_runs_in_the_sandbox(tmp_path):
    task = _task(tmp_path, demo(), template="{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(sv.DataError, match="unsafe"):
        examples(task)


def test_errors_say_what_to_do(tmp_path):
    with pytest.raises(sv.DataError, match="template='chatml'"):
        _task(tmp_path, demo())
    with pytest.raises(sv.DataError, match="extra_tokens"):
        _task(tmp_path, demo(), template="chatml")
    with pytest.raises(sv.DataError, match=r'line 1: message 1 of "messages" lacks its "role"'):
        examples(_task(tmp_path, demo(extra_tokens=MARKERS), [[{"speaker": "human", "value": "a"}]], template="chatml"))


def test_fields_that_change_nothing_give_a_warning():
    vocabulary, chat = demo(extra_tokens=MARKERS), _chat("When?", "Now.")

    def encode(messages, **options):
        return [part.tolist() for part in sv.encode_chat(vocabulary, messages, **{"template": "chatml"} | options)]

    with pytest.warns(UserWarning, match="weight of 1"):
        assert encode([message | {"weight": 1} for message in chat]) == encode(chat)
    with pytest.warns(UserWarning, match="no JSON schemas"):
        assert encode(chat, tools=["hammer"]) == encode(chat)
    with pytest.raises(sv.DataError, match="tools_field=None"):
        encode(chat, tools=["hammer"], template="{{ tools }}{{ messages }}")


def test_a_template_with_one_eos_at_the_end():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ eos_token }}"
    ids, weights = sv.encode_chat(demo(), _chat("a", "crab", "b", "kelp"), template=template)
    assert demo().decode(ids[weights > 0].tolist(), False).split() == ["crab", "kelp"]


_CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "tides"}}]}


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("chat", "template", "message"),
    [
        ([{"role": "user", "content": "a"}, {"role": "system", "content": "b"}], "chatml", 'it has "user", "system"'),
        ([*_chat("a"), _CALL], "chatml", "can't express tool calls"),
        (_chat([{"type": "image"}], "b"), "chatml", "content in parts"),
        ([*_chat("a"), _CALL], "{% for turn in messages %}{{ '>' + turn.content }}{% endfor %}", "template fails"),
    ],
)
def test_a_conversation_that_cannot_be_learned_is_a_bad_record(tmp_path, chat, template, message):
    vocabulary, chats = demo(extra_tokens=MARKERS), [CHATS[0], chat]
    with pytest.raises(tf.errors.OpError, match=f"a.jsonl, line 2: .*{message}"):
        examples(_task(tmp_path, vocabulary, chats, template=template))
    seqio.TaskRegistry.reset()
    task = _task(tmp_path, vocabulary, chats, skip=True, template=template)
    assert len(examples(task)) == task.counts()["skipped_records"] == 1
    foreign = sv.add_task(
        "f", function_source([{"messages": json.dumps(chat)}]), vocabulary, sv.Chat(template=template)
    )
    with pytest.raises(tf.errors.OpError, match=message):
        examples(foreign)


@pytest.mark.slow
@pytest.mark.xdist_group("qwen3")
def test_parquets_padding_nulls_are_left_out(tmp_path):
    records = [{"messages": CASES[case][0], "tools": CASES[case][1]} for case in ("two calls at once", "one turn")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    texts.write_jsonl(tmp_path / "a.jsonl", records)
    vocabulary = samples.load("qwen3", t5_start_tokens=True)
    table, lines = (
        examples(sv.add_task(n, {"train": tmp_path / n}, vocabulary, "chat")) for n in ("a.parquet", "a.jsonl")
    )
    assert table == lines and TOOLS[1]["function"]["description"] in vocabulary.decode(lines[0]["targets"], False)


def test_too_long_and_examples_without_loss(tmp_path):
    chats = [_chat("crab " * 99, "a"), _chat("a", "crab " * 99), _chat("a", "b"), [user("a"), answer("b", weight=0)]]
    vocabulary, counts = demo(extra_tokens=MARKERS), {}
    for too_long in "truncate", "drop":
        task = _task(tmp_path, vocabulary, chats, template="chatml", too_long=too_long)
        found = examples(task, {"targets": 64})
        counts[too_long] = len(found), task.counts()["dropped_examples"], task.counts()["dropped_records"]
        assert all(any(example["loss_mask"]) for example in found)
        seqio.TaskRegistry.reset()
    assert counts == {"truncate": (2, 1, 1), "drop": (1, 2, 1)}
    with pytest.raises(tf.errors.OpError, match="longer than"):
        examples(_task(tmp_path, vocabulary, chats, template="chatml", too_long="error"), {"targets": 64})


@pytest.mark.slow_after_first
@pytest.mark.xdist_group("llama3")
@pytest.mark.parametrize("start", ["bos", "first_token"])
def test_no_setting_doubles_the_bos(tmp_path, start):
    vocabulary = samples.load("llama3", t5_start_tokens=True)
    task = _task(tmp_path, vocabulary, CHATS[:1], template=samples.chat_templates()["llama3"])
    ids = examples(task)[0]["targets"]
    (row,) = listed(
        seqio.get_dataset("t", {"targets": 64}, sv.LMFeatureConverter(bos_id=vocabulary.bos_id, start=start))
    )
    assert ids[0] == vocabulary.bos_id
    assert (row["decoder_input_tokens"][: len(ids) - 1], row["decoder_target_tokens"][: len(ids) - 1]) == (
        ids[:-1],
        ids[1:],
    )
