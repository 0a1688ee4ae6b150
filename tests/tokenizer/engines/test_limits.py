import concurrent.futures

import pytest
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.graph import memo, resources
from seqio_vocabs.graph.rows import Rows
from tests import samples, texts, tiny
from tests.references import Tokenizers, reference


@pytest.mark.slow_after_first
@samples.each("llama3", "mistral")
@pytest.mark.parametrize("text", ["~" * 2_000_000, " " * 2_000_000 + "x"], ids=["word", "spaces"])
def test_two_million_of_one_character_round_trip(name, text):
    vocabulary = samples.load(name, engine="graph")
    assert vocabulary.decode_tf(vocabulary.encode_tf(text)).numpy().decode() == text


@pytest.mark.slow
@samples.each("llama3")
def test_two_million_spaces_on_the_python_engine(name, capfd):
    text = " " * 2_000_000 + "x"
    expected = samples.load(name, engine="graph").encode_tf(text).numpy().tolist()
    vocabulary, tokenizer = samples.load(name, engine="python"), sv.Tokenizer.load(samples.path(name), encoding=name)
    assert vocabulary.encode_tf(text).numpy().tolist() == vocabulary.encode(text) == tokenizer.encode(text) == expected
    assert "panic" not in capfd.readouterr().err


@samples.each("llama3", "cl100k")
def test_runs_of_spaces_in_a_long_text_give_tiktokens_ids(name):
    runs = [space * count for count in (1, 255, 256, 257, 258, 512, 513) for space in (" ", "\n", "\xa0 ")]
    text = "kelp " * 100_000 + "".join(f"{run}{end}" for run in runs for end in ("x", "1", "\n.", "")) + " " * 257
    assert [samples.load(name, engine="python").encode(text)] == reference(name).encode([text])


@pytest.mark.slow_after_first
@samples.each("gpt2", "t5", "bert")
def test_long_runs_give_the_librarys_ids(name):
    batch = ["~" * 20_000, " " * 20_000 + "x", "ab" * 5000, "海藻" * 5000]
    assert samples.load(name, engine="graph").encode_tf(batch).to_list() == reference(name).encode(batch)


@pytest.mark.parametrize("engine", ["graph", "python"])
def test_document_over_the_limit_is_refused(tmp_path, engine):
    vocabulary = sv.load(tiny.tokenizer_json(tmp_path), engine=engine, max_document_bytes=9)
    assert vocabulary.decode(vocabulary.encode_tf("海藻海")) == "海藻海"
    with pytest.raises(sv.VocabularyError, match=r"9 bytes.*max_document_bytes"):
        vocabulary.encode("海藻海x")
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_document_bytes"):
        list(tf.data.Dataset.from_tensors("海藻海x").map(vocabulary.encode_tf))


def test_default_limit_is_32_mib(tmp_path):
    with pytest.raises(tf.errors.InvalidArgumentError, match="33,554,432"):
        sv.load(tiny.tokenizer_json(tmp_path)).encode_tf("a" * (2**25 + 1))


@pytest.mark.parametrize("engine", ["graph", "python"])
def test_invalid_utf8_becomes_the_replacement_character(tmp_path, engine):
    broken = [b"a\xffb", b"\xe6\xb5", b"\xed\xa0\x80x", b"\xc0\xaf", b"\xf4\x90\x80\x80", b"\xf0\x9f\xa6 ok"]
    for path in tiny.tokenizer_json(tmp_path), tiny.sentencepiece_model(tmp_path, byte_fallback=True):
        vocabulary = sv.load(path, engine=engine)
        expected = [vocabulary.encode(text.decode(errors="replace")) for text in broken]
        assert vocabulary.encode_tf(broken).to_list() == expected == list(map(vocabulary.encode, broken))
        assert vocabulary.encode("a\ud800") == vocabulary.encode("a\ufffd")


@pytest.mark.slow
def test_threads_that_fight_over_a_few_remembered_words(tmp_path, monkeypatch):
    monkeypatch.setattr(memo, "_MAX_ROWS", 7)
    path = tiny.tokenizer_json(tmp_path, added_tokens=[tiny.added("<forgetful>")])
    vocabulary, library = sv.load(path), Tokenizers(path.read_bytes())
    words = [
        "qz",
        "zq",
        "q\0",
        "q\0\0",
        "~" * 60,
        "~" * 61,
        "~" * 60 + "!",
        "kelp's",
        "海藻",
        "ion" * 9,
        "x" * 15,
        "x" * 16,
    ]
    batches = [words[at:] + words[: at // 2] for at in range(len(words))] * 100
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda batch: vocabulary.encode_tf(batch).to_list(), batches))
    assert found == list(map(library.encode, batches))


def test_a_remembered_word_is_not_encoded_again():
    remembered, asked = memo.GraphMemo(1000), []

    def encode(words):
        asked.extend(words.numpy())
        return Rows.one_each(tf.strings.length(words))

    assert remembered.around(encode)(tf.constant(["kelp", ""])).values.numpy().tolist() == [4, 0]
    assert remembered.around(encode)(tf.constant(["", "kelp\0", "kelp"])).values.numpy().tolist() == [0, 5, 4]
    remembered.around(encode, are_parts=True)(tf.constant(["kelp"]))
    assert asked == [b"kelp", b"", b"kelp\0", b"kelp"]


def test_loading_within_a_distribution_strategy(tmp_path):
    path = tiny.tokenizer_json(tmp_path, added_tokens=[tiny.added("<mirrored>")])
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        dataset = tf.data.Dataset.from_tensors(texts.AWKWARD).map(sv.load(path).encode_tf)
        assert next(iter(dataset)).to_list() == Tokenizers(path.read_bytes()).encode(texts.AWKWARD)


def test_tables_exist_once_per_process(tmp_path):
    path = tiny.tokenizer_json(tmp_path)
    tf.data.Dataset.from_tensors("kelp").map(sv.load(path).encode_tf)
    before = set(resources._handles)
    tf.data.Dataset.from_tensors(["kelp"]).map(sv.load(path).encode_tf)
    assert before >= set(resources._handles) != set()
