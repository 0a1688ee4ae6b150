"""With no option set, every route gives a model one sequence, and it is the library's."""

import datetime
import json

import gin
import pytest
import seqio

import seqio_vocabs as sv
from seqio_vocabs.seqio_adapters.registering.gin_tasks import macro, register_from_gin
from tests import samples, texts
from tests.helpers import build_caches
from tests.objectives.chat import sweep
from tests.objectives.chat.conversations import ONE, in_parts
from tests.objectives.framing import routes
from tests.references import reference

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TEXT = "Go! The tide is out at six."
# By sample: the ids that its model has before a document and after it, from its makers' code and configs.
ENDS = {
    **dict.fromkeys(("t5", "t5_model"), ([], [1])),
    "gpt2": ([50256], [50256]),
    "smollm2": ([], [2]),
    **dict.fromkeys(("roberta", "xlmr"), ([0], [2])),
    **dict.fromkeys(("bert", "mbert"), ([101], [102])),
    **dict.fromkeys(("xlmr_model", "mistral", "llama2", "tekken"), ([1], [2])),
    "llama3": ([128000], [128001]),
    "llama4": ([200000], [200001]),
    "qwen": ([], [151643]),
    "qwen3": ([], [151645]),
    "olmo1": ([], [50279]),
    "olmo2": ([100257], [100257]),
    **dict.fromkeys(("gemma", "gemma3", "gemma4"), ([2], [1])),
    "deepseek": ([0], [1]),
    "cl100k": ([], [100257]),
    "o200k": ([], [199999]),
}
GIN_FILES = {
    "t5_model": "t5",
    "gpt2": "gpt2",
    "bert": "bert",
    "mistral": "llama",
    "llama2": "molmo",
    "llama3": "llama3",
    "qwen": "qwen",
    "qwen3": "qwen3",
    "olmo2": "olmo",
    "gemma3": "gemma",
}


def document_of(name):
    before, after = ENDS[name]
    return [*before, *reference(name).encode([TEXT])[0], *after]


def sequences(rows):
    return {route: routes.sequence_of(row) for route, row in rows.items()}


@pytest.mark.filterwarnings("ignore:.*numbers the pieces")
@pytest.mark.slow_after_first
@samples.each(*samples.NAMES)
def test_a_document(name, cli, tmp_path):
    source = routes.published(name, tmp_path)
    roles = {"eos_token": "[SEP]"} if name in ("bert", "mbert") else {}  # BERT has no EOS, so it must be named.
    rows = routes.first_rows(cli, tmp_path, source, {"text": TEXT}, "lm", sv.LMFeatureConverter(), roles=roles)
    found = sequences(rows)
    expected = dict.fromkeys(found, document_of(name))
    if name.startswith("t5"):  # As in SeqIO.
        expected["stream"] = expected["DeterministicDataset"] = [0, *document_of(name)]
    assert found == expected


@pytest.mark.slow_after_first
@samples.each(*GIN_FILES)
def test_a_document_under_the_gin_files(name, tmp_path):
    path, _, encoding = routes.published(name, tmp_path).partition(":")
    data = texts.write_jsonl(tmp_path / "a.jsonl", [{"text": TEXT}])
    files = [f"seqio_vocabs/configs/{file}.gin" for file in (f"vocabularies/{GIN_FILES[name]}", "objectives/lm")]
    bindings = [f"TOKENIZER={path!r}", "TASK_NAME='t'", f"DATA={{'train': {data!r}}}"]
    register_from_gin(files, [*bindings, f"seqio_vocabs.load.encoding={encoding or None!r}"], [])
    converter = gin.get_configurable(sv.DecoderFeatureConverter)(pack=True)
    found = routes.sequence_of(next(seqio.get_dataset("t", routes.LENGTHS, converter).as_numpy_iterator()))
    assert macro("VOCABULARY").to_source_ids(found) == [0] * (name == "t5_model") + document_of(name)


@pytest.mark.transformers
@samples.each("t5", "gpt2", "smollm2", "roberta", "xlmr", "bert", "qwen3", "mistral")
def test_the_table_has_what_transformers_adds(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    kind = transformers.LlamaTokenizer if name == "mistral" else transformers.AutoTokenizer
    if name == "qwen3":
        kind = transformers.Qwen2Tokenizer
    theirs = kind.from_pretrained(routes.published(name, tmp_path))
    ids = theirs(TEXT)["input_ids"]
    before = [theirs.bos_token_id] if theirs.bos_token and theirs.bos_token == theirs.eos_token else []
    assert document_of(name)[: len(before + ids)] == before + ids


@pytest.mark.transformers
@samples.each("qwen3", "smollm2")
def test_a_conversation_under_the_models_own_template(name, cli, tmp_path):
    transformers = pytest.importorskip("transformers")
    source = routes.published(name, tmp_path)
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(source).apply_chat_template(ONE, return_dict=False)
    record, flags = {"messages": ONE}, ["--objective=chat"]
    found = sequences(routes.first_rows(cli, tmp_path, source, record, "chat", sv.LMFeatureConverter(), flags=flags))
    assert found == dict.fromkeys(found, expected)


@pytest.mark.transformers
@pytest.mark.xdist_group("templates")
@pytest.mark.parametrize("family", sweep.FAMILIES)
def test_a_conversation_under_each_template(family, tmp_path):
    theirs = sweep.tokenizers_of(family)[0]
    theirs.save_pretrained(tmp_path / "model")
    # A model's config names a BOS whether or not its tokenizer does.
    (tmp_path / "model" / "config.json").write_text(json.dumps({"bos_token_id": theirs.eos_token_id}))
    vocabulary, expected = sv.load(tmp_path / "model"), {}
    messages = in_parts(ONE) if family in sweep.TAKE_PARTS else ONE
    data = texts.write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    for name, template in samples.chat_templates().items():
        if sweep.family_of(name) == family:
            expected[name] = theirs.apply_chat_template(messages, chat_template=template, return_dict=False)
            chat = sv.Chat(template=template, template_options={"today": datetime.date.today().isoformat()})
            sv.add_task(name, {"train": data}, vocabulary, chat)
    build_caches(tmp_path / "cache")
    for name, ids in expected.items():
        converter = sv.LMFeatureConverter()
        found = {
            "open_dataset": sv.open_dataset(tmp_path / "cache" / name, routes.LENGTHS)[0],
            "stream": next(seqio.get_dataset(name, routes.LENGTHS, converter).as_numpy_iterator()),
            "DeterministicDataset": sv.DeterministicDataset(name, routes.LENGTHS, converter)[0],
        }
        assert sequences(found) == dict.fromkeys(found, ids), name
