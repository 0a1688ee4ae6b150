import functools
import pickle
import random
import warnings

import gin
import pytest

import seqio_vocabs as sv
from tests import references, samples, texts
from tests.editing import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KINDS = ("mistral", "t5_model", "t5", "gpt2")
_choices = random.Random(0)
# Words of two to four characters, from so few characters that many lie inside others.
CHINESE = sorted(
    {"".join(_choices.choices("潮汐珊瑚礁海藻蟹滩浪湾岛鲸鲨贝螺", k=_choices.randint(2, 4))) for _ in range(600)}
)
SPACED = ["bladderwrack", "holdfast", "zooxanthellae", "Laminaria", "naïveté", "водоросль"]


@functools.cache
def extended(name):
    return sv.extend(samples.load(name), CHINESE + SPACED)


def tokens(vocabulary, text):
    return [vocabulary.id_to_token(id) for id in vocabulary.encode(text)]


def holds(vocabulary, text, word):
    return word in [vocabulary.decode([id]).strip() for id in vocabulary.encode(text)]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", KINDS)
def test_every_word_is_one_token_also_inside_a_run(name):
    new = extended(name)
    assert list(new.extension.added) == CHINESE + SPACED
    assert [word for word in CHINESE if not (holds(new, word, word) and holds(new, f"大{word}区", word))] == []
    for word in SPACED:
        assert len(new.encode(word)) == 1
        assert holds(new, f"the {word}, and", word)
        assert holds(new, f"({word})", word)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", KINDS)
def test_old_tokens_and_other_texts_keep_their_ids(name):
    old, new = samples.load(name), extended(name)
    assert all(new.id_to_token(id) == old.id_to_token(id) for id in range(old.vocab_size))
    assert (new.pad_id, new.bos_id, new.eos_id, new.unk_id) == (old.pad_id, old.bos_id, old.eos_id, old.unk_id)
    others = [text for text in texts.mixed() if not any(word in text for word in CHINESE)]
    assert [new.encode(text) for text in others] == references.reference(name).encode(others)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_the_graph_and_the_source_library_agree_on_the_result(name, tmp_path):
    new = extended(name)
    new.save(tmp_path)
    assert sv.load(tmp_path) == new
    model = tmp_path / "tokenizer.model"
    library = (
        references.SentencePiece(model)
        if model.exists()
        else references.Tokenizers((tmp_path / "tokenizer.json").read_bytes())
    )
    given = ["".join(CHINESE[::7]), " ".join(SPACED), "a " + " ".join(CHINESE[:9]), *texts.AWKWARD]
    assert new.engine == "graph"
    assert new.encode_tf(given).to_list() == library.encode(given)
    assert new.decode_batch(library.encode(given[:3])) == given[:3]


@pytest.mark.parametrize("name", ["mistral", "gpt2"])
def test_old_merges_keep_priority(name):
    new = sv.extend(samples.load(name), ["潮汐", "ngt"])
    given = ["strength", "the strength of lengths"]
    assert [new.encode(text) for text in given] == references.reference(name).encode(given)
    assert len(new.encode("ngt")) == 1


@pytest.mark.slow
def test_a_rank_file_is_extended():
    old = samples.load("qwen", engine="python")
    new = sv.extend(old, ["珊瑚礁", "中国", "来越", "bladderwrack"])
    assert holds(new, "大珊瑚礁区", "珊瑚礁")
    assert (new.extension.present, new.extension.yielding) == (("中国",), ("来越",))
    assert (new.eos_id, new.embedding_size, new.engine) == (151_643, 151_936, "python")
    others = ["越来越", *texts.mixed()]
    assert [new.encode(text) for text in others] == references.reference("qwen").encode(others)


@pytest.mark.parametrize("style", ["prepend", "first"])
def test_metaspace_bpe(style, tmp_path):
    old = sv.load(tiny.metaspace_bpe(tmp_path, style))
    inside_an_old_token = "tribut"
    new = sv.extend(old, ["珊瑚礁", "holdfast", inside_an_old_token])
    assert new.engine == "graph"
    assert len(new.encode("holdfast")) == len(new.encode(inside_an_old_token)) == 1
    text = "大珊瑚礁区 has a holdfast."
    assert {"珊瑚礁", " holdfast"} <= {token.replace("▁", " ") for token in tokens(new, text)}
    assert new.decode(new.encode_tf(text)) == text


def test_a_piece_that_holds_a_word_matched_whole(tmp_path):
    new = sv.extend(sv.load(tiny.metaspace_bpe(tmp_path, "first")), ["珊瑚", "▁珊瑚礁"])
    assert tokens(new, "a 珊瑚礁")[-1] == " 珊瑚礁"


def test_steps_between_are_added_and_reported(tmp_path):
    old = sv.load(tiny.byte_level(tmp_path))
    # An added token with this spelling would decode wrongly, so only merges can make it.
    with pytest.warns(UserWarning, match="intermediate tokens"):
        new = sv.extend(old, ["café"])
    assert new.decode(new.encode("café")) == "café"
    assert len(new.encode("café")) == len(new.encode(" café")) == 1
    assert new.vocab_size == old.vocab_size + 2 + len(new.extension.steps)
    assert all(step in "cafÃ©" for step in new.extension.steps)


def test_words_that_the_pre_tokenizer_would_cut(tmp_path):
    words = ["COVID-19", "habeas corpus", "C++"]
    new = sv.extend(sv.load(tiny.byte_level(tmp_path)), words)
    assert [len(new.encode(form)) for word in words for form in (word, f" {word}")] == [1] * 6


def test_words_already_there_are_skipped_and_counted():
    old = samples.load("gpt2")
    with warnings.catch_warnings(action="error"):
        new = sv.extend(old, ["the", "的", "<|endoftext|>"])
    assert new == old
    assert new.extension.present == ("the", "的", "<|endoftext|>")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "word", "reason"),
    [
        ("t5", "habeas corpus", "cuts it into"),
        ("t5_model", "\u200b", "normalizer deletes"),
        ("mistral", "<s>", "reserved token"),
        ("mistral", "<0x41>", "reserved token"),
        ("mistral", "xq" * 60, "longer than 100"),
        ("gpt2", "a<|endoftext|>", "holds the special token"),
    ],
)
def test_a_word_that_cannot_be_one_token_is_reported_and_leaves_nothing(name, word, reason):
    old = samples.load(name)
    with pytest.warns(UserWarning, match=reason):
        new = sv.extend(old, [word])
    assert list(new.extension.unreachable) == [word]
    assert new == old


def test_words_are_normalized_as_text_is():
    new = sv.extend(samples.load("t5_model"), ["ｺﾝﾌﾞ", "コンブ"])
    assert new.vocab_size == 32_001
    assert tokens(new, "ｺﾝﾌﾞ") == tokens(new, "コンブ") == ["▁", "コンブ"]


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_the_pieces_of_another_model(model_type, tmp_path):
    donor = sv.train_sentencepiece(list(texts.LANGUAGES.values()) * 3, 480, model_type="bpe")
    donor.save(tmp_path)
    new = sv.extend(tiny.trained(model_type), tmp_path / "tokenizer.model")
    assert new.extension.unreachable == {}
    assert all(new.token_to_id(donor.id_to_token(id)) for id in range(3, donor.vocab_size))
    russian = texts.LANGUAGES["Russian"]
    assert len(new.encode(russian)) < len(russian)
    assert new.decode(new.encode(russian)) == russian


def test_the_layout_stays(tmp_path):
    old = sv.load(tiny.byte_level(tmp_path), t5_start_tokens=True, extra_ids=3, extra_tokens=["<|tool|>"])
    new = sv.extend(old, ["珊瑚礁"])
    assert new.encode("珊瑚礁") == [old.vocab_size]
    assert new.encode("<extra_id_0>\0<|tool|>") == old.encode("<extra_id_0>\0<|tool|>")
    assert (new.pad_id, new.eos_id, new.extra_ids, new.num_extra_tokens) == (0, 1, 3, 1)
    assert new.to_source_ids(list(range(old.vocab_size))) == old.to_source_ids(list(range(old.vocab_size)))
    assert new.encode("珊瑚礁", parse_special_tokens=False) == [old.vocab_size]


@pytest.mark.parametrize("kind", ["unigram", "bpe", "bytes"])
def test_extending_twice(kind, tmp_path):
    old = sv.load(tiny.byte_level(tmp_path)) if kind == "bytes" else tiny.trained(kind)
    new = sv.extend(sv.extend(old, ["珊瑚礁"]), ["珊瑚", "珊瑚礁", "大珊瑚礁"])
    assert new.extension.present == ("珊瑚礁",)
    assert tokens(new, "珊瑚珊瑚礁大珊瑚礁")[-3:] == ["珊瑚", "珊瑚礁", "大珊瑚礁"]


def test_the_result_pickles_and_ignores_gin_bindings():
    old = tiny.trained()
    gin.parse_config("seqio_vocabs.SentencePieceVocabulary.extra_ids = 7\nseqio_vocabs.load.extra_ids = 7")
    new = sv.extend(old, ["珊瑚礁"])
    assert new.vocab_size == old.vocab_size + 1
    assert pickle.loads(pickle.dumps(new)) == new


def test_other_kinds_are_refused():
    with pytest.raises(sv.UnsupportedError, match="WordPiece"):
        sv.extend(samples.load("bert", engine="python"), ["kelp"])
    with pytest.raises(sv.VocabularyError, match="not a str"):
        sv.extend("gpt2", ["kelp"])
