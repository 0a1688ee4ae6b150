"""Tokenizers' folders beside transformers: `.model` files, named templates and special-token variables."""

import json
import shutil

import pytest

import seqio_vocabs as sv
from tests import samples
from tests.objectives.chat.conversations import CALL, CASES, TOOLS, system

pytestmark = pytest.mark.transformers

# In Mistral's manner: no generation prompt, and the system prompt and the tools move to the last question.
MOVING = """{{ bos_token }}
{%- set last = messages | selectattr("role", "eq", "user") | list | last %}
{%- for m in messages if m.role != "system" %}
  {%- if m.role == "user" %}
    {%- if tools and m == last %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif -%}
    [INST]{% if m == last and messages[0].role == "system" %}{{ messages[0].content + "\n\n" }}{% endif %}
    {{- m.content }}[/INST]
  {%- elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute="function") | list | tojson }}{{ eos_token }}
  {%- elif m.role == "tool" %}[TOOL_RESULTS]{"content": {{ m.content }}, "id": "{{ m.tool_call_id }}"}[/TOOL_RESULTS]
  {%- else %}{{ " " + m.content | trim + eos_token }}
  {%- endif %}
{%- endfor %}"""


def both(folder, source, **config):
    import transformers

    shutil.copy(source, folder / ("tokenizer.json" if source.suffix == ".json" else "tokenizer.model"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return transformers.AutoTokenizer.from_pretrained(folder), sv.Tokenizer.load(folder)


def check(theirs, ours, messages, tools=None, template=None):
    ids, weights = sv.encode_chat(ours, messages, tools=tools, template=template)
    assert ids.tolist() == theirs.apply_chat_template(messages, tools=tools, chat_template=template, return_dict=False)
    learned, rest = theirs.decode(ids[weights > 0]), theirs.decode(ids[weights == 0])
    assert "IN" not in learned and "OUT" not in rest
    return learned


@pytest.mark.xdist_group("mistral")
@pytest.mark.parametrize("legacy", [False, True])
def test_a_model_file_with_a_template_that_moves_texts(tmp_path, legacy):
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "chat_template": MOVING, **roles}
    pair = both(tmp_path, samples.path("mistral"), **config)
    assert check(*pair, CASES["several turns"][0]).count("</s>") == 3
    assert "[TOOL_CALLS]" in check(*pair, [system(), *CALL], TOOLS)
    assert check(*pair, CASES["two calls in a row"][0], TOOLS).count("</s>") == 3
    sv.load(tmp_path).save(tmp_path / "saved")
    check(pair[0], sv.Tokenizer.load(tmp_path / "saved"), CASES["several turns"][0])


@pytest.mark.xdist_group("gemma3")
def test_gemmas_model_file(tmp_path):
    config = {"tokenizer_class": "GemmaTokenizer", "chat_template": samples.chat_templates()["gemma3"]}
    assert (
        check(*both(tmp_path, samples.path("gemma3"), **config), CASES["several turns"][0]).count("<end_of_turn>") == 3
    )


@pytest.mark.xdist_group("smollm2")
def test_named_templates_and_every_special_token_variable(tmp_path):
    turns = "{% for m in messages %}{{ sep_token }}{{ m.role }} {{ m.content }}{{ eot_token }}{% endfor %}"
    texts = {"default": turns, "tool_use": "{{ tools | tojson }}" + turns, "rag": "{{ pad_token }}" + turns}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": [{"name": name, "template": text} for name, text in texts.items()],
        "sep_token": "<|im_start|>",
        "pad_token": "<reponame>",
        "extra_special_tokens": {"eot_token": "<|im_end|>"},
    }
    pair = both(tmp_path, samples.path("smollm2") / "tokenizer.json", **config)
    for options in {}, {"tools": TOOLS}, {"tools": []}, {"template": "rag"}:
        assert check(*pair, CASES["one turn"][0], **options) == " OUTa At 6:40.<|im_end|>"
