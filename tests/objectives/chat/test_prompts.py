import pytest
import seqio

import seqio_vocabs as sv
from tests import samples, texts
from tests.helpers import demo, examples, ids_of
from tests.objectives.chat.conversations import CALL, TOOLS, answer, user
from tests.references import reference

QUESTION = "<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n"


def task_of(folder, records, vocabulary, objective, **options):
    return sv.add_task("t", {"train": texts.write_jsonl(folder / "a.jsonl", records)}, vocabulary, objective, **options)


@pytest.mark.xdist_group("smollm2")
def test_the_closing_answer_is_the_reference(tmp_path):
    records = [
        {"messages": [user("When?"), answer("At six.")]},
        {"messages": [user("When?")]},
        {"prompt": "When?"},
        {"messages": [user("When?"), answer("Six."), user("When?")]},
    ]
    vocabulary, numbered = samples.load("smollm2", t5_start_tokens=True), [r | {"n": n} for n, r in enumerate(records)]
    task = task_of(tmp_path, numbered, vocabulary, sv.Prompts(template="chatml"), keep_fields=["n"])
    found, encode = examples(task), reference("smollm2").encode
    prompts = [QUESTION] * 3 + [f"{QUESTION}Six.<|im_end|>\n{QUESTION}"]
    assert [vocabulary.to_source_ids(x["inputs"]) for x in found] == encode(prompts)
    assert [vocabulary.to_source_ids(x["targets"]) for x in found] == encode(["At six.", "", "", ""])
    assert [(x["targets_pretokenized"], x["n"]) for x in found] == [(b"At six.", 0), (b"", 1), (b"", 2), (b"", 3)]
    assert task.postprocess_fn("<think>Hm.</think> At six.\n") == "At six."
    assert list(task.predict_metric_fns) == [sv.exact_match]


@pytest.mark.xdist_group("qwen3")
def test_a_call_as_the_reference():
    tokenizer = sv.Tokenizer.load(samples.path("qwen3")).parsing(False)
    example = sv.Prompts().encode({"messages": CALL[:2], "tools": TOOLS}, tokenizer)
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "OUTa"}}\n</tool_call>'
    assert example["targets_pretokenized"].endswith(call)
    assert sv.Prompts().stop_id(tokenizer) == tokenizer.token_to_id("<|im_end|>")


def test_text_to_text_without_targets(tmp_path):
    records = [{"q": "crab"}, {"q": "kelp", "a": 7}]
    with pytest.raises(sv.DataError, match="targets_optional=True"):
        examples(task_of(tmp_path, records, demo(), sv.TextToText("{q}", "is {a}")))
    seqio.TaskRegistry.reset()
    found = examples(task_of(tmp_path, records, demo(), sv.TextToText("{q}", "is {a}", targets_optional=True)))
    assert [x["inputs"] for x in found] == ids_of(["crab", "kelp"])
    assert [(x["targets"], x["targets_pretokenized"]) for x in found] == [([], b""), (*ids_of(["is 7"]), b"is 7")]
