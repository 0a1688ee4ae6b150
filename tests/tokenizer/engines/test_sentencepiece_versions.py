"""Under every version of sentencepiece, the ids are those of TensorFlow Text's kernel, on which SeqIO trains.

`make test-sentencepiece` runs this file again with version 0.2.1.
"""

import pytest
import tensorflow_text as tf_text

import seqio_vocabs as sv
from tests import samples, texts

# Unigram finds several best splits of a run of one character.
TIES = [f"{'a ' * count}{mark * count} b" for mark in "-.=*0" for count in range(2, 40)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5_model", "mistral"])
def test_every_engine_gives_the_kernels_ids(name):
    path, documents = samples.path(name), [*TIES, *texts.english()[:50]]
    kernel = tf_text.SentencepieceTokenizer(path.read_bytes())
    expected = kernel.tokenize(documents).to_list()
    assert sv.Tokenizer.load(path).encode_many(documents, False) == expected
    for engine in "auto", "python":
        vocabulary = sv.load(path, engine=engine)
        assert [vocabulary.encode(text, False) for text in documents] == expected
        assert vocabulary.encode_tf(documents, False).to_list() == expected
    assert vocabulary.decode(expected[-1]) == kernel.detokenize(expected[-1]).numpy().decode()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*spells")
@pytest.mark.xdist_group("t5_model")
def test_check_conversations_and_markers_work_with_t5s_model(cli, tmp_path):
    path = samples.path("t5_model")
    tokenize = tf_text.SentencepieceTokenizer(path.read_bytes()).tokenize
    status, _, messages = cli("check", path, "--data", texts.write_jsonl(tmp_path / "a.jsonl", TIES))
    assert status == 0, messages

    vocabulary, spelled = sv.load(path, extra_ids=100), f"{TIES[20]} </s> b"
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    chat = [{"role": "user", "content": spelled}, {"role": "assistant", "content": "b"}]
    ids, weights = sv.encode_chat(vocabulary, chat, template=template)
    assert ids[weights == 0].tolist() == [*tokenize(spelled).numpy(), 1]

    question = f"{TIES[20]} <extra_id_1>"
    source = {"train": texts.write_jsonl(tmp_path / "b.jsonl", [{"q": question, "a": "b"}])}
    task = sv.add_task("t", source, vocabulary, sv.TextToText("{q} <extra_id_0>", "{a}"))
    example = next(task.get_dataset(None, shuffle=False).as_numpy_iterator())
    assert example["inputs"].tolist() == [*tokenize(question).numpy(), 32099, 1]
