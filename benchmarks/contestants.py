"""The vocabularies that are measured: ours, and what users have today."""

import functools
import importlib

import numpy as np
import seqio
import tensorflow as tf
import tensorflow_text as tf_text

import seqio_vocabs as sv
from benchmarks import corpora
from tests import samples
from tests.references import Tokenizers, reference

OLD_CALLBACK, GIGATOKEN, KERAS = "callback 0.23", "callback gigatoken", "KerasHub"
# T5's model with `use_fast_tokenizer`, on both sides.
T5_FAST = "t5_model, fast"
PACKAGES = {
    OLD_CALLBACK: ["tokenizers==0.23.3"],
    GIGATOKEN: ["gigatoken"],
    # It imports with no later Keras, and loads with no later tokenizers.
    KERAS: ["keras-hub==0.32.0", "keras==3.15.1", "tokenizers==0.23.3"],
}


def file_of(tokenizer):
    """Qwen's ranks are restated as tokenizer.json, which every peer reads. `check` holds that to tiktoken's ids."""
    if tokenizer == T5_FAST:
        return samples.path("t5_model")
    if tokenizer != "qwen":
        return samples.path(tokenizer) / "tokenizer.json" if tokenizer == "gpt2" else samples.path(tokenizer)
    folder = samples.CACHE / "qwen-json"
    if not folder.exists():
        samples.load("qwen").save(folder)
        # With this file the python engine would go back to tiktoken.
        (folder / "seqio_vocabs.json").unlink()
    return folder / "tokenizer.json"


class Callback(seqio.PassThroughVocabulary):
    """The usual wrapper: one `numpy_function` for each example."""

    def __init__(self, encode):
        super().__init__(200_000, eos_id=1)
        self._encode_one = lambda text: np.asarray(encode(text), np.int32)

    def encode_tf(self, text):
        return tf.ensure_shape(tf.numpy_function(self._encode_one, [text], tf.int32, stateful=False), [None])


class Free(sv.HuggingFaceVocabulary):
    """Gives as many ids as a tokenizer would, at no cost."""

    ids_per_byte = 0.25

    def encode_tf(self, texts, parse_special_tokens=True):
        lengths = tf.cast(tf.cast(tf.strings.length(texts), tf.float32) * self.ids_per_byte, tf.int64)
        return tf.RaggedTensor.from_row_lengths(tf.fill([tf.reduce_sum(lengths)], 7), lengths, validate=False)


def make(tokenizer, who):
    path, extra_ids = file_of(tokenizer), 100 * tokenizer.startswith("t5_model")
    if tokenizer == T5_FAST:
        return (sv if who == "graph" else seqio).SentencePieceVocabulary(str(path), extra_ids, use_fast_tokenizer=True)
    if who in ("graph", "python", "graph per example"):
        return sv.load(path, engine=who.split()[0], t5_start_tokens=True, extra_ids=extra_ids)
    if who == "free":
        return Free(path, t5_start_tokens=True)
    if who in ("stock", "stock kernel"):
        return seqio.SentencePieceVocabulary(str(path), extra_ids)
    if who == GIGATOKEN:
        return Callback(importlib.import_module("gigatoken").Tokenizer(str(path)).encode)
    if who == KERAS:
        return _keras_hub(path)
    encode = functools.partial(Tokenizers(path.read_bytes()).native.encode, add_special_tokens=False)
    return Callback(lambda text: encode(text.decode()).ids)


def _keras_hub(path):
    model = sv.load(path).as_tokenizer().spec.model
    tokenizer = importlib.import_module("keras_hub").tokenizers.BytePairTokenizer(
        dict(model.vocab), list(map(" ".join, model.merges))
    )
    vocabulary = seqio.PassThroughVocabulary(200_000)
    vocabulary.encode_tf = tokenizer.tokenize
    return vocabulary


def disagreeing(pairs, folder, names):
    """Those of the (tokenizer, contestant) `pairs` whose ids aren't the source library's."""
    texts = [
        text for name in names for text in corpora.read(corpora.path_of(folder, name))[: 3 if "kB" in name else 100]
    ]
    wrong = []
    for tokenizer, who in pairs:
        vocabulary = make(tokenizer, who)
        if isinstance(vocabulary, Callback):
            found = [
                ids.numpy().tolist() for ids in tf.data.Dataset.from_tensor_slices(texts).map(vocabulary.encode_tf)
            ]
        else:
            ids = tf.data.Dataset.from_tensors(texts).map(vocabulary.encode_tf).get_single_element()
            found = (vocabulary.to_source_ids(ids) if isinstance(vocabulary, sv.Vocabulary) else ids).to_list()
        wrong += [[tokenizer, who]] * (found != _expected(tokenizer, texts))
    return wrong


def _expected(tokenizer, texts):
    if tokenizer == T5_FAST:
        return tf_text.FastSentencepieceTokenizer(file_of(tokenizer).read_bytes()).tokenize(texts).to_list()
    return reference(tokenizer).encode(texts)
