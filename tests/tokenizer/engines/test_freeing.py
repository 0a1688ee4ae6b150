"""A tokenizer's tables go with its last vocabulary, but never from under a graph that uses them."""

import gc
import weakref

import pytest
import sentencepiece
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.graph import resources
from seqio_vocabs.tokenizer.formats import files
from tests import tiny
from tests.references import Tokenizers

TEXT = "the tide is out"


@pytest.fixture(params=["bpe", "unigram", "tokenizer.json"])
def path_and_ids(request, tmp_path, monkeypatch):
    """A tokenizer that no other test has loaded, and its library's ids for TEXT."""
    monkeypatch.setattr(files, "_computed", weakref.WeakValueDictionary())
    if request.param == "tokenizer.json":
        path = tiny.tokenizer_json(tmp_path, added_tokens=[tiny.added(request.node.name)])
        return path, Tokenizers(path.read_bytes()).encode([TEXT])[0]
    path = tiny.sentencepiece_model(tmp_path, model_type=request.param, control_symbols=request.node.name)
    return path, sentencepiece.SentencePieceProcessor(model_file=str(path)).encode(TEXT)


def exists(handle):
    """Destroys the resource to find out."""
    try:
        tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=False)
    except tf.errors.NotFoundError:
        return False
    return True


def test_tables_are_freed_with_the_last_vocabulary(path_and_ids):
    path, ids = path_and_ids
    before = dict(resources._handles)
    first, second = sv.load(path), sv.load(path)
    assert first.encode(TEXT) == first.encode_tf(TEXT).numpy().tolist() == ids
    spec = weakref.ref(first.as_tokenizer()._spec)
    handles = [tf.identity(handle) for key, handle in resources._handles.items() if key not in before]
    del first
    gc.collect()
    assert spec() is second.as_tokenizer()._spec and second.encode_tf(TEXT).numpy().tolist() == ids
    del second
    gc.collect()
    assert spec() is None and handles and not any(map(exists, handles))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("method", ["encode_tf", "words_tf"])
def test_a_dataset_outlives_its_vocabulary(path_and_ids, method):
    path, ids = path_and_ids
    vocabulary = sv.load(path)
    spec = weakref.ref(vocabulary.as_tokenizer()._spec)
    dataset = tf.data.Dataset.from_tensors(TEXT).map(getattr(vocabulary, method))
    # A dataset that comes out of a function refers to no Python object that went in.
    dataset = tf.function(lambda given: given.take(1), autograph=False)(dataset)
    del vocabulary
    for _ in "the dataset", "what its functions held":
        gc.collect()
    assert spec() is None
    found = next(iter(dataset)).numpy().tolist()
    assert found == ids if method == "encode_tf" else len(found) == 4


@pytest.mark.parametrize("path_and_ids", ["unigram"], indirect=True)
def test_a_graph_of_tensorflow_1_leaves_no_resource_to_a_later_vocabulary(path_and_ids):
    path, ids = path_and_ids

    def in_a_session():
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            return session.run(sv.load(path).encode_tf(TEXT)).tolist()

    for encode in in_a_session, in_a_session, lambda: sv.load(path).encode_tf(TEXT).numpy().tolist():
        assert encode() == ids
        gc.collect()


def test_a_new_vocabulary_takes_no_resource_that_was_only_kept_for_a_dataset(path_and_ids):
    """Such a resource is lost when TensorFlow connects to a cluster."""
    path, ids = path_and_ids
    before = dict(resources._handles)
    tf.data.Dataset.from_tensors(TEXT).map(sv.load(path).encode_tf)
    for _ in "the dataset", "what its functions held":
        gc.collect()
    kept = [handle for key, handle in resources._kept.items() if key not in before]
    assert kept and all(map(exists, kept))
    assert sv.load(path).encode_tf(TEXT).numpy().tolist() == ids
