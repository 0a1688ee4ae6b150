"""The config files beside a tokenizer: tokens and roles for a `.model`, and what chat templates need."""

import json
import shutil
from pathlib import Path

import pytest
import seqio

import seqio_vocabs as sv
from tests import parity, references, samples, texts, tiny
from tests.tiny import added

STORED = Path(__file__).parents[2] / "stored"
CHATML = {32000: added("<|im_end|>"), 32001: added("<|im_start|>")}
FRAGMENTS = ["<|im_end|>", "<|im_start|>", "<tool>"] * 8


def folder_with(folder, model, **configs):
    folder.mkdir(exist_ok=True)
    shutil.copy(model, folder / "tokenizer.model")
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return folder


def chat_model(folder, model, size, **settings):
    tokens = [added("<|im_end|>"), added("<|im_start|>"), added("<tool>", special=False)]
    config = {"eos_token": "<|im_end|>", "added_tokens_decoder": dict(enumerate(tokens, size)), **settings}
    return folder_with(folder, model, tokenizer_config=config)


def tiny_llama(folder):
    settings = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    return tiny.sentencepiece_model(folder, model_type="bpe", user_defined_symbols="<unused0>", **settings)


@pytest.mark.xdist_group("mistral")
@pytest.mark.parametrize(
    "configs",
    [
        {"tokenizer_config": {"eos_token": "<|im_end|>", "added_tokens_decoder": CHATML}},
        {
            "added_tokens": {"<|im_end|>": 32000, "<|im_start|>": 32001},
            "special_tokens_map": {"eos_token": {"content": "<|im_end|>"}},
        },
        {"added_tokens": {"<|im_end|>": 32000, "<|im_start|>": 32001}, "config": {"eos_token_id": 32000}},
    ],
)
def test_tokens_and_eos_that_only_the_config_has(tmp_path, configs):
    folder = folder_with(tmp_path, samples.path("mistral"), **configs)
    vocabulary = sv.load(folder, engine="python")
    assert (vocabulary.vocab_size, vocabulary.eos_id, vocabulary.bos_id) == (32_002, 32_000, 1)
    assert vocabulary.encode("<|im_start|>user\nhi<|im_end|>") == [32_001, 1838, 13, 5365, 32_000]
    assert vocabulary.decode([32_001, 1838, 32_000, 1838]) == "<|im_start|>user"
    assert sv.SentencePieceVocabulary(folder / "tokenizer.model") == vocabulary


@pytest.mark.transformers
@pytest.mark.parametrize(
    ("name", "size", "settings"),
    [
        ("mistral", 32_000, {"tokenizer_class": "LlamaTokenizer"}),
        ("mistral", 32_000, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("gemma", 256_000, {"tokenizer_class": "GemmaTokenizer", "mask_token": None}),
    ],
)
def test_a_model_with_a_config_gives_the_ids_of_transformers(tmp_path, name, size, settings):
    import transformers

    folder = chat_model(tmp_path, samples.path(name), size, **settings)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), sv.load(folder, engine="graph")
    # At a text's start and in runs of spaces, transformers differs from SentencePiece with or without added tokens.
    batch = [text for text in parity.random_texts(1500, FRAGMENTS) if text[:1] not in " ▁" and "  " not in text]
    batch = [text for text in batch if not any(piece in text for piece in ("<s>", "</s>", "<unk>", "<pad>", "▁"))]
    expected = theirs(batch, add_special_tokens=False)["input_ids"]
    assert ours.encode_tf(batch).to_list() == expected == list(map(ours.encode, batch))
    assert (ours.eos_id, ours.vocab_size) == (theirs.eos_token_id, size + 3) and len(batch) > 500


@pytest.mark.slow_after_first
@pytest.mark.library
@pytest.mark.filterwarnings("ignore:.*saved")
@pytest.mark.parametrize("kind", ["first", "always", "unigram"])
def test_the_engines_and_the_saved_files_agree(tmp_path, kind):
    model = tiny.sentencepiece_model(tmp_path) if kind == "unigram" else tiny_llama(tmp_path)
    folder = chat_model(tmp_path / "chat", model, 500, legacy=kind == "always")
    vocabulary = sv.load(folder, engine="graph", extra_tokens=["<x>"], extra_ids=2)
    batch = parity.random_texts(500, FRAGMENTS)
    for parse in True, False:
        assert vocabulary.encode_tf(batch, parse).to_list() == [vocabulary.encode(text, parse) for text in batch]
    assert {500, 501, 502} & set(vocabulary.encode("<|im_end|><|im_start|><tool>", False)) == {502}
    library = references.SentencePiece(model)
    if kind != "first":
        before, after = library.encode(["the tide", "is out"])
        assert vocabulary.encode("<tool>the tide<|im_end|><tool>is out") == [502, *before, 500, 502, *after]
    assert not [note for note in vocabulary.save(tmp_path / "saved") if "other ids for" in note]
    assert sv.load(tmp_path / "saved") == vocabulary


def test_a_config_that_says_what_the_model_says_changes_nothing(tmp_path):
    model = tiny_llama(tmp_path)
    tokens = {0: added("<pad>"), 1: added("</s>"), 2: added("<unk>"), 500: added("<extra_id_0>", lstrip=True)}
    config = {"eos_token": "</s>", "pad_token": "<pad>", "added_tokens_decoder": tokens}
    vocabulary = sv.load(folder_with(tmp_path / "t5", model, tokenizer_config=config, config={"bos_token_id": 2}))
    assert vocabulary == sv.load(model)


def test_a_config_with_another_numbering_is_refused_unless_the_model_is_named(tmp_path):
    model = tiny_llama(tmp_path)
    config = {"eos_token": "<unk>", "added_tokens_decoder": {2: added("</s>"), 501: added("<mask>")}}
    with pytest.raises(sv.UnsupportedError, match=r"gives '</s>' another id.*name that file"):
        sv.load(folder_with(tmp_path / "xlmr", model, tokenizer_config=config))
    with pytest.warns(UserWarning, match="gives '</s>' another id"):
        assert sv.load(tmp_path / "xlmr" / "tokenizer.model") == sv.load(model)
    with pytest.raises(sv.UnsupportedError, match="names '<end>' as eos_token, and gives it no id"):
        sv.load(folder_with(tmp_path / "bare", model, tokenizer_config={"eos_token": "<end>"}))


def test_a_reserved_piece_gets_a_name_or_a_role_and_a_gap_stays(tmp_path):
    model = tiny_llama(tmp_path)
    renamed = sv.load(folder_with(tmp_path / "a", model, added_tokens={"<a>": 3, "<b>": 505}), engine="python")
    assert renamed.encode("<a><b>") == [3, 505] and renamed.vocab_size == 506
    stopping = sv.load(folder_with(tmp_path / "b", model, tokenizer_config={"eos_token": "<unused0>"}), engine="python")
    assert stopping.eos_id == 3 and 3 in stopping.encode("<unused0>") and 3 not in stopping.encode("<unused0>", False)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [({400: added("<a>")}, "gives id 400 to '<a>'"), ({500: added("<a>", rstrip=True)}, "'<a>' with rstrip")],
)
def test_what_sentencepiece_cant_do_is_refused(tmp_path, tokens, message):
    folder = folder_with(tmp_path / "a", tiny_llama(tmp_path), tokenizer_config={"added_tokens_decoder": tokens})
    with pytest.raises(sv.VocabularyError, match=f"{message}.*folder of its own"):
        sv.load(folder)


def test_a_cache_of_the_release_that_ignored_the_config_is_refused(tmp_path, monkeypatch):
    shutil.copytree(STORED / "caches", tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    seqio.set_global_cache_dirs(["v1"])

    def read(model):
        seqio.TaskRegistry.reset()
        vocabulary = sv.load(model, extra_tokens=["<|im_start|>", "<|im_end|>"])
        return list(sv.add_task("lm", {"train": "text.jsonl"}, vocabulary, "lm").get_dataset(None, use_cached=True))

    chat_model(tmp_path / "chat", "tokenizer.model", references.SentencePiece("tokenizer.model").size)
    with pytest.raises(sv.CacheError, match=r"the vocabulary was .* Rebuild it"):
        read(tmp_path / "chat")
    assert len(read(folder_with(tmp_path / "alone", tmp_path / "chat" / "tokenizer.model"))) == 14


def test_a_folder_saved_in_format_version_2_loads_equal():
    """Never write it anew, nor change a value here."""
    folder = STORED / "vocabularies" / "config_tokens_v2"
    vocabulary, library = sv.load(folder), references.SentencePiece(folder / "tokenizer.model")
    assert (vocabulary.fingerprint, vocabulary.vocab_size, vocabulary.eos_id) == (
        "v1-7bbdce5309061fcfdd69791864f9e100",
        63,
        60,
    )
    before, after = library.encode(["the tide", "is out"])
    assert vocabulary.encode("<|im_start|>the tide<tool>is out") == [61, *before, 62, *after]


@pytest.mark.slow
@pytest.mark.xdist_group("gemma4")
def test_a_model_whose_pieces_come_last(tmp_path):
    vocabulary, library = sv.Tokenizer.load(samples.path("gemma4")), references.reference("gemma4")
    assert vocabulary.encode_many(texts.mixed()) == library.encode(texts.mixed())
    data = samples.path("gemma4").read_bytes()
    # Just before a piece, which is its tag, its length, and its text's tag and length.
    (tmp_path / "cut.model").write_bytes(data[: data.index("\n\x07▁tide".encode()) - 2])
    with pytest.raises(sv.VocabularyError, match=r"cut off after [\d,]+ of 262,144 pieces"):
        sv.load(tmp_path / "cut.model")


NAMED = {
    "chat_template": [{"name": "default", "template": "{{ boi_token }}"}, {"name": "tool_use", "template": "{{ 2 }}"}],
    "eos_token": "<a>",
    "add_bos_token": True,
    "cls_token": {"content": "<b>", "__type": "AddedToken"},
    "image_token": "<c>",
    "extra_special_tokens": {"boi_token": "<d>"},
}


def named_folder(folder):
    tiny.tokenizer_json(folder, added_tokens=[added(f"<{name}>") for name in "abcd"])
    (folder / "tokenizer_config.json").write_text(json.dumps(NAMED))
    return folder


def test_named_templates_and_tokens_are_read_and_saved(tmp_path):
    tokenizer = sv.Tokenizer.load(named_folder(tmp_path))
    tokenizer.save(tmp_path / "saved")
    for spec in tokenizer._spec, sv.Tokenizer.load(tmp_path / "saved")._spec:
        assert (spec.chat_template, spec.named_templates) == ("{{ boi_token }}", {"tool_use": "{{ 2 }}"})
        assert spec.named_tokens == {"cls_token": "<b>", "image_token": "<c>", "boi_token": "<d>"}


@pytest.mark.transformers
def test_named_templates_and_tokens_are_those_of_transformers(tmp_path):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(named_folder(tmp_path))
    sv.Tokenizer.load(tmp_path).save(tmp_path / "saved")
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (again.special_tokens_map, again.chat_template) == (theirs.special_tokens_map, theirs.chat_template)
    for source in tmp_path, theirs:
        spec = sv.Tokenizer.load(source)._spec
        assert {**spec.named_tokens, "eos_token": "<a>"} == theirs.special_tokens_map
        assert {**spec.named_templates, "default": spec.chat_template} == theirs.chat_template
