import functools

import hypothesis
import pytest
from hypothesis import strategies

import seqio_vocabs as sv
from tests import references, samples, texts
from tests.editing import tiny

NAMES = ("mistral", "t5_model", "t5", "gpt2", "bert")


class Bytes:
    """A user's own tokenizer, which notes the most ids that it was asked to decode at once."""

    vocab_size = 256
    most = 0

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        self.most = max(self.most, len(ids))
        return bytes(ids).decode(errors="replace")


@functools.cache
def load(name):
    return sv.PythonVocabulary(Bytes()) if name == "object" else samples.load(name)


def pieces(vocabulary, ids, **options):
    stream = vocabulary.stream_decoder(**options)
    return [*map(stream.step, ids), stream.flush()]


@pytest.mark.parametrize("name", NAMES)
def test_pieces_join_to_the_librarys_text(name):
    library, vocabulary = references.reference(name), load(name)
    for ids in library.encode(["slow green wave", *texts.AWKWARD, *texts.LANGUAGES.values()]):
        assert "".join(pieces(vocabulary, ids)) == library.decode(ids)


@pytest.mark.parametrize("name", ["mistral", "gpt2", "object"])
def test_text_comes_as_soon_as_a_character_is_whole(name):
    vocabulary = load(name)
    assert [piece for piece in pieces(vocabulary, vocabulary.encode("🦀𓀀🦀"))[:-1] if piece] == ["🦀", "𓀀", "🦀"]


@pytest.mark.parametrize("name", [*NAMES, "object"])
@hypothesis.given(
    ids=strategies.lists(strategies.integers(-1, 260) | strategies.integers(0, 51_000), max_size=30),
    options=strategies.fixed_dictionaries(
        dict.fromkeys(("truncate_at_eos", "skip_special_tokens"), strategies.booleans())
    ),
)
def test_any_ids_join_to_decode(name, ids, options):
    assert "".join(pieces(load(name), ids, **options)) == load(name).decode(ids, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_byte_fallback_in_tokenizer_json(tmp_path):
    vocabulary = sv.load(tiny.metaspace_bpe(tmp_path, "first"))
    library = references.Tokenizers((tmp_path / "tokenizer.json").read_bytes())
    (ids,) = library.encode(["a 潮汐 b"])
    for kept in ids, ids[:3] + ids[4:], ids[:4]:
        assert "".join(pieces(vocabulary, kept)) == library.decode(kept)


def test_the_work_per_id_is_bounded_also_in_broken_bytes():
    tokenizer = Bytes()
    vocabulary = sv.PythonVocabulary(tokenizer)
    data = b"kelp" * 100 + b"\xff" * 300 + "\ufffd".encode() * 300 + b"\xf0\x9f" * 300 + "🦀".encode()
    assert "".join(pieces(vocabulary, data)) == data.decode(errors="replace")
    assert tokenizer.most < 30


def test_unigrams():
    vocabulary = sv.UnigramVocabulary(["slow", "wave"])
    assert pieces(vocabulary, [1, 0, 2]) == ["slow", "", " wave", ""]
