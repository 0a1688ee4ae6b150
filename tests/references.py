"""Each sample as its source library runs it, without any of our code. Expected ids and texts come from here."""

import ast
import base64
import functools
import json
import unicodedata
import unittest.mock

import sentencepiece
import tiktoken
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tiktoken_ext import openai_public

from tests import samples


class Tokenizers:
    def __init__(self, text):
        document = {**json.loads(text), "padding": None, "truncation": None}
        loaded = tokenizers.Tokenizer.from_str(json.dumps(document))
        self.native = loaded.compile() if hasattr(loaded, "compile") else loaded
        self.size = len(document["model"]["vocab"])

    def encode(self, texts):
        return [list(encoding.ids) for encoding in self.native.encode_batch(list(texts), add_special_tokens=False)]

    def decode(self, ids):
        return self.native.decode(ids, skip_special_tokens=False)


class SentencePiece:
    def __init__(self, path):
        self.native = sentencepiece.SentencePieceProcessor(model_file=str(path))
        self.size = len(self.native)
        model = sentencepiece_model_pb2.ModelProto.FromString(self.native.serialized_model_proto())
        self._is_unigram = model.trainer_spec.model_type == model.trainer_spec.UNIGRAM

    def encode(self, texts):
        """From 0.2.2 the library breaks Unigram's ties otherwise than the kernel that SeqIO trains with."""
        if not self._is_unigram or not (texts := list(texts)):
            return self.native.encode(list(texts))
        return self._kernel.tokenize(texts).to_list()

    @functools.cached_property
    def _kernel(self):
        import tensorflow_text

        return tensorflow_text.SentencepieceTokenizer(self.native.serialized_model_proto())

    def decode(self, ids):
        return self.native.decode(ids) if ids else ""


class Tiktoken:
    """Ordinary text only: the makers' packages keep their special tokens in code, which the tests don't run."""

    def __init__(self, pattern, ranks, offset=0, nfc=False):
        self.ranks = ranks
        self.native = tiktoken.Encoding("reference", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        self.offset, self.nfc, self.size = offset, nfc, offset + len(ranks)

    def encode(self, texts):
        texts = [unicodedata.normalize("NFC", text) if self.nfc else text for text in texts]
        return [[id + self.offset for id in self.native.encode_ordinary(text)] for text in texts]

    def decode(self, ids):
        return self.native.decode([id - self.offset for id in ids])


def openai_encoding(name):
    """tiktoken's own definition of an encoding, without the ranks, which it would download."""
    loaders = dict.fromkeys(("load_tiktoken_bpe", "data_gym_to_mergeable_bpe_ranks"), lambda *_, **__: {})
    with unittest.mock.patch.multiple(openai_public, **loaders):
        return openai_public.ENCODING_CONSTRUCTORS[name]()


def makers_pattern(name):
    if samples.ENCODINGS[name] in openai_public.ENCODING_CONSTRUCTORS:
        return openai_encoding(samples.ENCODINGS[name])["pat_str"]
    requirement, _, source = samples.PACKAGED[name]
    nodes = ast.walk(ast.parse(samples.from_package(requirement, source).read_text()))
    return next(node.value for node in nodes if isinstance(node, ast.Constant) and r"\s+(?!\S)" in str(node.value))


@functools.cache
def reference(name):
    path = samples.path(name)
    if name in samples.ENCODINGS:
        ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, path.read_text().splitlines())}
        return Tiktoken(makers_pattern(name), ranks, nfc=name == "qwen")
    if name == "tekken":
        document = json.loads(path.read_bytes())
        config = document["config"]
        offset = config["default_num_special_tokens"]
        entries = document["vocab"][: config["default_vocab_size"] - offset]
        return Tiktoken(config["pattern"], {base64.b64decode(e["token_bytes"]): e["rank"] for e in entries}, offset)
    if name in samples.MODELS:
        return SentencePiece(path)
    return Tokenizers((path / "tokenizer.json" if path.is_dir() else path).read_bytes())
