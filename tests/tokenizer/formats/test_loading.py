import base64
import json
import random
import shutil

import pytest
import tiktoken

import seqio_vocabs as sv
from seqio_vocabs.core.text import BYTE_ALPHABET, spelled_bytes
from tests import parity, samples, texts, tiny
from tests.references import Tiktoken, Tokenizers, openai_encoding, reference

PATTERN = r" ?\p{L}+|\p{N}{1,2}|\s+(?!\S)|\s|[^\s\p{L}\p{N}]"


def _ranks():
    return {spelled_bytes(token): id for token, id in tiny.byte_bpe(["wxyz"])["vocab"].items()}


def _rank_file(folder, ranks):
    path = folder / "ranks"
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()))
    return path


def _tekken(folder):
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in _ranks().items()]
    config = {"pattern": PATTERN, "default_num_special_tokens": 20, "default_vocab_size": 400, "version": "v3"}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    return folder / "tekken.json"


def test_kind_is_read_from_the_content_and_nothing_is_written(tmp_path):
    shutil.move(tiny.sentencepiece_model(tmp_path), tmp_path / "a.json")
    shutil.move(tiny.tokenizer_json(tmp_path), tmp_path / "b.model")
    assert isinstance(sv.load(tmp_path / "a.json"), sv.SentencePieceVocabulary)
    assert isinstance(sv.load(tmp_path / "b.model"), sv.HuggingFaceVocabulary)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.json", "b.model"]


@pytest.mark.xdist_group("gpt2")
def test_hub_name_with_roles_from_config_json():
    local = samples.load("gpt2")
    vocabulary = sv.load(samples.HUB["gpt2"])
    assert vocabulary == local and (vocabulary.bos_id, vocabulary.eos_id, vocabulary.pad_id) == (50256,) * 3


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "files"),
    [
        pytest.param("gpt2", ["vocab.json", "merges.txt"], marks=pytest.mark.xdist_group("gpt2")),
        pytest.param("bert", ["vocab.txt"], marks=pytest.mark.xdist_group("bert")),
    ],
)
def test_older_files_as_windows_saves_them(tmp_path, name, files):
    for file in files:
        data = (samples.path(name) / file).read_bytes()
        (tmp_path / file).write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    assert parity.mismatches(sv.load(tmp_path, engine="graph"), reference(name), texts.mixed()) == []


@pytest.mark.library
def test_file_decides_over_its_config_and_padding_is_ignored(tmp_path):
    expected = Tokenizers(tiny.tokenizer_json(tmp_path).read_bytes()).encode(texts.mixed())
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "a"}
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    tiny.tokenizer_json(tmp_path, padding=padding, truncation=truncation)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    for engine in "graph", "python":
        assert sv.load(tmp_path, engine=engine).encode_tf(texts.mixed()).to_list() == expected


def test_empty_token_has_no_role(tmp_path):
    vocabulary = sv.load(tiny.tokenizer_json(tmp_path, tiny.byte_bpe([""]), pre_tokenizer=tiny.BYTE_LEVEL))
    assert (vocabulary.pad_id, vocabulary.bos_id, vocabulary.eos_id, vocabulary.unk_id) == (None,) * 4


def test_rank_file_with_its_own_pattern_and_special_tokens(tmp_path):
    path, special = _rank_file(tmp_path, _ranks()), {"<|endoftext|>": 500, "[q]": 502}
    vocabulary = sv.TiktokenVocabulary(path, pattern=PATTERN, special_tokens=special, engine="graph")
    library = tiktoken.Encoding("tiny", pat_str=PATTERN, mergeable_ranks=_ranks(), special_tokens=special)
    batch = ["wxyz", *texts.mixed(), *parity.random_texts(300, special)]
    expected = library.encode_batch(batch, allowed_special="all")
    assert vocabulary.encode_tf(batch).to_list() == expected == list(map(vocabulary.encode, batch))
    assert (vocabulary.vocab_size, vocabulary.eos_id, len(expected[0])) == (503, 500, 1)
    with pytest.raises(sv.VocabularyError, match="gpt2, cl100k_base, o200k_base, o200k_harmony, llama3, llama4, qwen2"):
        sv.load(path)
    with pytest.raises(sv.VocabularyError, match="151,643"):
        sv.load(path, encoding="qwen2")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["gpt2", "cl100k_base", "o200k_base"])
def test_openais_encodings_split_as_tiktokens_own(tmp_path, name):
    theirs, ours = openai_encoding(name), sv.formats.tiktoken.ENCODINGS[name]
    assert dict(ours.special_tokens) == theirs["special_tokens"]
    vocabulary = sv.load(_rank_file(tmp_path, _ranks()), pattern=ours.pattern, engine="graph")
    batch = [*texts.mixed(), *parity.random_texts(1000), *parity.code_point_texts(step=499)]
    assert parity.mismatches(vocabulary, Tiktoken(theirs["pat_str"], _ranks()), batch) == []


@pytest.mark.xdist_group("o200k")
def test_o200k_harmony_is_gpt_osss_tokenizer(cli):
    theirs = openai_encoding("o200k_harmony") | {"mergeable_ranks": reference("o200k").ranks}
    # tiktoken has two names for 200018. gpt-oss's own tokenizer.json has only the other, <|endofprompt|>.
    del theirs["special_tokens"]["<|reserved_200018|>"]
    library, ours = tiktoken.Encoding(**theirs), sv.Tokenizer.load(samples.path("o200k"), encoding="o200k_harmony")
    batch = [*texts.mixed(), " a".join(theirs["special_tokens"])]
    assert ours.encode_many(batch) == library.encode_batch(batch, allowed_special="all")
    assert (ours.vocab_size, ours.bos_id, ours.eos_id, ours.pad_id) == (library.n_vocab, 199_998, 200_002, 199_999)
    status, output, _ = cli("inspect", f"{samples.path('o200k')}:o200k_harmony")
    assert status == 0 and "<|return|>" in output


def test_an_unknown_encoding_after_a_file_gets_the_known_ones(cli, tmp_path):
    status, _, message = cli("inspect", f"{_rank_file(tmp_path, _ranks())}:o300k")
    assert status == 1 and "Unknown encoding 'o300k'" in message and "o200k_harmony" in message


@pytest.mark.xdist_group("qwen")
def test_qwen2s_sizes():
    vocabulary = samples.load("qwen")
    assert (vocabulary.eos_id, vocabulary.vocab_size, vocabulary.embedding_size) == (151_643, 151_646, 151_936)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html><html>", "HTML page"),
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: b"", "empty"),
    ],
)
@pytest.mark.parametrize("make", [tiny.sentencepiece_model, tiny.tokenizer_json, _tekken])
def test_error_says_what_is_there_in_place_of_a_model(tmp_path, make, spoil, message):
    path = tmp_path / make(tmp_path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(sv.VocabularyError, match=f"{path.name}.*{message}"):
        sv.load(path)


def test_missing_model(tmp_path, monkeypatch):
    with pytest.raises(sv.VocabularyError, match=r"none\.model: no such file"):
        sv.load(tmp_path / "none.model")
    with pytest.raises(sv.VocabularyError, match="holds no tokenizer"):
        sv.load(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(sv.VocabularyError, match=r"nobody/nothing.*the hub didn't give it"):
        sv.load("nobody/nothing")


def _json_with_bpe(folder):
    return tiny.tokenizer_json(folder, added_tokens=[tiny.added("<a>")], normalizer=tiny.replace("x", "y"))


@pytest.mark.slow_after_first
@pytest.mark.filterwarnings("ignore:.*the graph engine can't run")
@pytest.mark.parametrize(
    "make",
    [
        lambda folder: tiny.sentencepiece_model(folder, normalization_rule_name="identity"),
        tiny.sentencepiece_model,
        _json_with_bpe,
        _tekken,
        lambda folder: _rank_file(folder, _ranks()),
    ],
    ids=["pieces", "normalizer", "tokenizer.json", "tekken", "ranks"],
)
def test_damaged_file_is_refused_or_has_another_fingerprint_or_the_same_ids(tmp_path, make):
    """No format has a checksum, so a changed letter can make another valid tokenizer."""
    path = tmp_path / make(tmp_path)
    options = {"pattern": PATTERN} if path.name == "ranks" else {}
    clean, data, dice, text = sv.load(path, **options), path.read_bytes(), random.Random(0), texts.english()[0]
    expected, refused = clean.encode(text), 0
    for _ in range(150):
        at = dice.choice([dice.randrange(len(data)), dice.randrange(200), len(data) - 1 - dice.randrange(400)])
        cut = dice.choice([1, 1, 1, 30, len(data)])
        path.write_bytes(data[:at] + dice.choice([b"", dice.randbytes(1), b"7", b"e"]) + data[at + cut :])
        try:
            vocabulary = sv.load(path, **options)
            assert vocabulary.encode(text) == expected or vocabulary != clean
        except sv.VocabularyError:
            refused += 1
    assert refused > 30


def _write_configs(folder, **configs):
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))


@pytest.mark.parametrize("model", [tiny.byte_bpe, tiny.fallback_bpe])
def test_a_model_configs_id_doesnt_take_an_ordinary_token_out_of_the_text(tmp_path, model):
    parts = {"pre_tokenizer": tiny.BYTE_LEVEL, "decoder": tiny.BYTE_LEVEL} if model is tiny.byte_bpe else {}
    library = Tokenizers(tiny.tokenizer_json(tmp_path, model(), [tiny.added("END")], **parts).read_bytes())
    text = "the other <0x00>\0"
    ((first, *_, last),), ((end,),) = library.encode([text]), library.encode(["END"])
    _write_configs(tmp_path, config={"pad_token_id": first, "bos_token_id": last, "eos_token_id": end})
    vocabulary = sv.load(tmp_path, engine="python")
    assert (vocabulary.bos_id, vocabulary.pad_id, vocabulary.eos_id) == (None, end, end)
    assert [vocabulary.encode(text)] == library.encode([text])
    assert vocabulary.decode(vocabulary.encode(text)) == library.decode(library.encode([text])[0])


def test_a_model_config_names_a_special_token_that_only_the_model_lists(tmp_path):
    tiny.tokenizer_json(tmp_path, tiny.fallback_bpe())
    _write_configs(tmp_path, config={"eos_token_id": 2})
    assert sv.load(tmp_path, engine="python").eos_id == 2


@pytest.mark.parametrize(
    ("config", "eos"),
    [
        ({"eos_token": "<a>"}, "<b>"),
        ({"eos_token": ""}, "<b>"),
        ({"eos_token": "<a>", "added_tokens_decoder": {}}, "<a>"),
    ],
)
def test_of_two_configs_that_disagree_transformers_choice_holds(tmp_path, config, eos):
    tiny.tokenizer_json(tmp_path, added_tokens=[tiny.added("<a>"), tiny.added("<b>")])
    _write_configs(tmp_path, tokenizer_config=config, special_tokens_map={"eos_token": "<b>"})
    vocabulary = sv.load(tmp_path, engine="python")
    assert vocabulary.id_to_token(vocabulary.eos_id) == eos


def test_the_model_config_can_name_the_tokenizers_class(tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\na\n")
    _write_configs(tmp_path, config={"tokenizer_class": "BertJapaneseTokenizer"})
    with pytest.raises(sv.UnsupportedError, match="BertJapaneseTokenizer"):
        sv.load(tmp_path)


def _older_bpe(folder, merges, tokens=("AC", "GT", "ACGT", "<|endoftext|>", "<|im_start|>"), **configs):
    vocab = tiny.numbered([*BYTE_ALPHABET, *tokens])
    (folder / "merges.txt").write_text(merges)
    _write_configs(folder, vocab=vocab, **configs)
    return vocab


def test_qwens_older_files_split_digits_without_a_named_class(tmp_path):
    vocab = _older_bpe(tmp_path, "1 2\n", ["12"], config={"model_type": "qwen2"})
    assert sv.load(tmp_path, engine="python").encode("12") == [vocab["1"], vocab["2"]]


def test_merges_txt_with_an_editors_spaces(tmp_path):
    vocab = _older_bpe(tmp_path, "#version: 0.2\nA C \nG T\t\n  \nAC GT\n")
    assert sv.load(tmp_path, engine="python").encode("ACGTAC") == [vocab["ACGT"], vocab["AC"]]


@pytest.mark.parametrize("merges", ["", "#version: 0.2\n", "A C\nG T\n"])
def test_merges_txt_that_ends_early(tmp_path, merges):
    _older_bpe(tmp_path, merges)
    with pytest.raises(sv.VocabularyError, match=r"merges\.txt is cut off"):
        sv.load(tmp_path)


@pytest.mark.parametrize("line_end", [b"\r", b"\r\n", b" \n"])
def test_rank_file_with_other_line_ends(tmp_path, line_end):
    path = _rank_file(tmp_path, _ranks())
    path.write_bytes(path.read_bytes().replace(b"\n", line_end))
    vocabulary = sv.load(path, pattern=PATTERN, engine="python")
    assert list(map(vocabulary.encode, texts.mixed())) == Tiktoken(PATTERN, _ranks()).encode(texts.mixed())


@pytest.mark.library
def test_a_repeated_line_of_vocab_txt_leaves_a_gap_that_survives_saving(tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\na\nb\na\nc\n")
    vocabulary = sv.load(tmp_path, extra_tokens=["<x>"], engine="python")
    assert vocabulary.save(tmp_path / "saved") == []
    library = Tokenizers((tmp_path / "saved" / "tokenizer.json").read_bytes())
    assert [vocabulary.encode("a b c <x>")] == library.encode(["a b c <x>"]) == [[3, 2, 4, 5]]
    assert sv.load(tmp_path / "saved", engine="python") == vocabulary


@pytest.mark.parametrize("id", [9000, -1])
def test_a_template_with_an_id_that_no_token_has(tmp_path, id):
    path = tiny.tokenizer_json(tmp_path, post_processor={"type": "BertProcessing", "cls": ["a", id], "sep": ["b", 1]})
    with pytest.raises(sv.VocabularyError, match=f"the template names id {id}"):
        sv.load(path)
