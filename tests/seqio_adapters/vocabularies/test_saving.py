import json
import os

import pytest
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.core import storage
from tests import parity, references, samples, texts
from tests.editing import tiny
from tests.tiny import sentencepiece_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LAYOUT = {"t5_start_tokens": True, "extra_ids": 8, "extra_tokens": ["<|tool|>"]}
SPECIAL = "up <extra_id_3>, then<|tool|> down<extra_id_0>"
MEMBERS = ("pad_id", "bos_id", "eos_id", "unk_id", "vocab_size", "embedding_size", "extra_ids", "num_extra_tokens")


def names(folder):
    return sorted(os.listdir(folder))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "options"),
    [("mistral", LAYOUT), ("t5_model", {"extra_ids": 100}), ("t5", {}), ("gpt2", LAYOUT), ("bert", {}), ("qwen", {})],
)
def test_load_reads_it_back_equal(name, options, tmp_path):
    vocabulary = samples.load(name, engine="python", **options)
    vocabulary.save(tmp_path)
    loaded = sv.load(tmp_path, engine="python")
    assert loaded == vocabulary
    assert [getattr(loaded, member) for member in MEMBERS] == [getattr(vocabulary, member) for member in MEMBERS]
    # The last holds a combining mark that only newer Unicode tables know.
    given = [*texts.mixed(), "a\u1acf\u0323"]
    assert loaded.to_source_ids([loaded.encode(text) for text in given]) == references.reference(name).encode(given)
    assert loaded.encode(SPECIAL) == vocabulary.encode(SPECIAL)
    assert loaded.decode(loaded.encode(SPECIAL)) == vocabulary.decode(vocabulary.encode(SPECIAL))


def test_ranks_after_special_tokens_and_with_a_layout(tmp_path):
    ranks = "".join(samples.path("qwen").read_text().splitlines(keepends=True)[:900])
    (tmp_path / "ranks.tiktoken").write_text(ranks)
    special = {"<|endoftext|>": 900, "<|far|>": 905}
    vocabulary = sv.load(tmp_path / "ranks.tiktoken", pattern=r" ?\S+|\s", special_tokens=special, **LAYOUT)
    vocabulary.save(tmp_path / "saved")
    loaded = sv.load(tmp_path / "saved")
    given = [*texts.AWKWARD, SPECIAL, 'Go! "now"<|far|>']
    assert loaded == vocabulary
    assert loaded.encode_tf(given).to_list() == [loaded.encode(t) for t in given] == list(map(vocabulary.encode, given))


def test_asking_for_the_same_layout_again_adds_nothing(tmp_path):
    vocabulary = samples.load("mistral", **LAYOUT)
    vocabulary.save(tmp_path)
    assert sv.load(tmp_path, **LAYOUT) == vocabulary


@pytest.mark.slow_after_first
@pytest.mark.library
@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_the_graph_runs_the_json_of_a_saved_sentencepiece_model(tmp_path, model_type):
    sv.load(sentencepiece_model(tmp_path, model_type=model_type), **LAYOUT).save(tmp_path / "saved")
    path = (tmp_path / "saved" / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    given = [*texts.mixed(), *parity.random_texts(300, ["<extra_id_3>", "<|tool|>", "</s>", "▁"])]
    assert parity.mismatches(sv.load(path, engine="graph"), references.Tokenizers(path.read_bytes()), given) == []


def test_sentencepiece_reads_the_model_with_its_layout(tmp_path):
    vocabulary = samples.load("mistral", **LAYOUT)
    vocabulary.save(tmp_path)
    assert names(tmp_path) == [
        "seqio_vocabs.json",
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer.vocab",
        "tokenizer_config.json",
    ]
    library = references.SentencePiece(tmp_path / "tokenizer.model").native
    assert (library.bos_id(), library.eos_id(), library.unk_id()) == (0, 1, 2)
    assert library.encode("crab <extra_id_3>, then") == vocabulary.encode("crab <extra_id_3>, then")
    lines = (tmp_path / "tokenizer.vocab").read_bytes().decode().removesuffix("\n").split("\n")
    assert [line.rpartition("\t")[0] for line in lines] == library.id_to_piece(list(range(len(library))))


@pytest.mark.parametrize("words", [[], ["海藻", "螃蟹", "礁石", "subclasses", "unhashable"]], ids=["as is", "extended"])
@pytest.mark.parametrize("name", ["mistral", "t5_model", "t5", "gpt2", "qwen"])
@pytest.mark.transformers
def test_transformers_gives_the_same_ids(name, words, tmp_path):
    transformers = pytest.importorskip("transformers")
    vocabulary = samples.load(name, engine="python", **LAYOUT)
    vocabulary = sv.extend(vocabulary, words) if words else vocabulary
    differences = vocabulary.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (len(theirs), theirs.pad_token_id, theirs.eos_token_id) == (vocabulary.vocab_size, 0, 1)
    given = [SPECIAL, *texts.LANGUAGES.values(), *texts.english(), *texts.source_code()]
    ours = [vocabulary.encode(text) for text in given]
    their_ids = theirs(given, add_special_tokens=False).input_ids
    if name == "t5_model":
        # Only the order of the pieces in a tie may differ.
        assert any("ties" in difference for difference in differences)
        ours, their_ids = list(map(sorted, ours)), list(map(sorted, their_ids))
    assert their_ids == ours


@pytest.mark.parametrize("name", ["bert", "smollm2"])
@pytest.mark.transformers
def test_transformers_keeps_the_templates(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    samples.load(name, engine="python").save(tmp_path)
    saved, source = map(transformers.AutoTokenizer.from_pretrained, (tmp_path, samples.path(name)))
    assert saved("low tide", "high tide").input_ids == source("low tide", "high tide").input_ids
    assert saved.chat_template == source.chat_template


def test_differences_are_returned_and_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="transformers finds .*</s>"):
        differences = tiny.trained("bpe").save(tmp_path / "pieces")
    assert len(differences) == 1
    assert sv.load(tiny.byte_level(tmp_path / "source")).save(tmp_path / "bytes") == []


def test_nothing_is_replaced_unasked(tmp_path):
    tiny.trained().save(tmp_path / "saved")
    (tmp_path / "saved" / "config.json").write_text('{"vocab_size": 999, "eos_token_id": 5}')
    other = sv.load(tiny.byte_level(tmp_path / "source"))
    with pytest.raises(sv.VocabularyError, match="already holds"):
        other.save(tmp_path / "saved")
    assert sv.load(tmp_path / "saved") == tiny.trained()
    other.save(tmp_path / "saved", overwrite=True)
    assert sv.load(tmp_path / "saved") == other
    assert names(tmp_path / "saved") == ["config.json", "seqio_vocabs.json", "tokenizer.json", "tokenizer_config.json"]
    with pytest.raises(sv.VocabularyError, match="is a file"):
        other.save(tmp_path / "saved" / "config.json", overwrite=True)


def test_a_failed_write_leaves_everything_as_it_was(tmp_path, monkeypatch):
    tiny.trained().save(tmp_path / "old")
    before, write = names(tmp_path / "old"), storage.write_bytes

    def fill_the_disk(path, data):
        if path.endswith("tokenizer_config.json"):
            raise OSError("No space left on device")
        write(path, data)

    monkeypatch.setattr(storage, "write_bytes", fill_the_disk)
    for folder in "new", "old":
        with pytest.raises(OSError, match="No space"):
            tiny.trained("bpe").save(tmp_path / folder, overwrite=True)
    assert (names(tmp_path), names(tmp_path / "old")) == (["old"], before)
    assert sv.load(tmp_path / "old") == tiny.trained()


def test_a_half_replaced_folder_is_refused(tmp_path, monkeypatch):
    tiny.trained().save(tmp_path)

    def interrupt(source, destination):
        raise KeyboardInterrupt

    monkeypatch.setattr(storage, "move_folder", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny.trained("bpe").save(tmp_path, overwrite=True)
    with pytest.raises(sv.VocabularyError, match="has changed since it was saved"):
        sv.load(tmp_path)


def test_the_working_directory_a_link_and_another_file_system(tmp_path, monkeypatch):
    for name in "here", "target":
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "target")
    monkeypatch.chdir(tmp_path / "here")
    for saved, read in (
        (".", "."),
        (tmp_path / "link", tmp_path / "target"),
        ("ram://models/saved", "ram://models/saved"),
    ):
        tiny.trained().save(saved)
        assert sv.load(read) == tiny.trained()
    tf.io.gfile.rmtree("ram://models/saved")


def test_a_newer_format_is_refused(tmp_path):
    tiny.trained().save(tmp_path)
    record = tmp_path / "seqio_vocabs.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 3}))
    with pytest.raises(sv.VocabularyError, match="newer seqio-vocabs"):
        sv.load(tmp_path)
