"""Random SentencePiece models and texts: python -m tests.tokenizer.fuzz FIRST_SEED COUNT"""

import contextlib
import functools
import io
import random
import sys
import tempfile

import numpy as np
import sentencepiece

from seqio_vocabs.core.text import byte_token
from seqio_vocabs.tokenizer.compiled.encoder import Encoder
from seqio_vocabs.tokenizer.compiled.model import DeclinedError, PieceTable
from seqio_vocabs.tokenizer.compiled.words import Memo
from seqio_vocabs.tokenizer.formats.sentencepiece import ModelProto, Piece, TrainerSpec, from_proto, load_processor

LETTERS = "ab-é海🦀▁"
_OTHERS = [" ", " ", "  ", "\n", "\0", "\u0301", "▂", "ﷺ", "\u3000", "\xad", "z", "\ufffd"]
_NOT_UTF8 = [b"\xff", b"\x80", b"\xc3", b"\xe2\x96", b"\xf0\x9f\xa6", b"\xed\xa0\x80", b"\xc0\x80", b"\xf4\x90\x80\x80"]
# Rules that delete, grow, make spaces and marks, and begin with another rule.
_RULES = {"\n": " ", "\xad": "", "a\u0301": "é", "ab": " b ", "aba": "▁", "z": "a b" * 20, "\u3000": "  ", "é": "b"}


@functools.cache
def rules(kind):
    if kind == "none":
        return b""
    with tempfile.NamedTemporaryFile("w") as file:
        for rule in _RULES.items():
            print(*(" ".join(f"{ord(letter):X}" for letter in side) for side in rule), sep="\t", file=file, flush=True)
        source = {"normalization_rule_tsv": file.name} if kind == "own" else {"normalization_rule_name": kind}
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["kelp"]), model_writer=model, model_type="char", minloglevel=2, **source
        )
    return ModelProto.FromString(model.getvalue()).normalizer_spec.precompiled_charsmap


def random_model(rng):
    """Few letters and few scores make ties common, and scores that differ by a hair let rounding decide."""
    proto, is_unigram = ModelProto(), rng.random() < 0.6
    proto.trainer_spec.model_type = TrainerSpec.UNIGRAM if is_unigram else TrainerSpec.BPE
    proto.normalizer_spec.precompiled_charsmap = rules(rng.choice(["none", "none", "own", "own", "nmt_nfkc"]))
    proto.normalizer_spec.add_dummy_prefix = rng.random() < 0.7
    proto.normalizer_spec.remove_extra_whitespaces = rng.random() < 0.5
    letters = [*rng.sample(LETTERS, rng.randint(1, len(LETTERS))), *rng.sample(_OTHERS[:4], rng.randint(0, 1))]
    spellings = ["".join(rng.choices(letters, k=rng.choice([1, 1, 2, 2, 2, 3, 4, 9]))) for _ in range(60)]
    unit, hair = rng.choice([-1, -0.1, -1.7, -3000.3, 0.3]), rng.choice([0, 1e-6, 1e-4, 1e-2, 1])
    proto.pieces.add(piece="<unk>", type=Piece.UNKNOWN)
    if rng.random() < 0.4:
        proto.trainer_spec.byte_fallback = True
        proto.pieces.extend(Piece(piece=byte_token(byte), type=Piece.BYTE) for byte in range(256))
    kinds = [Piece.NORMAL] * 20 + [Piece.USER_DEFINED, Piece.CONTROL] * rng.randint(0, 2) + [Piece.UNUSED] * is_unigram
    for index, spelling in enumerate(dict.fromkeys(["▁", *spellings[: rng.randint(1, 60)]])):
        score = unit * (len(spelling) if is_unigram else rng.randint(1, 9)) + hair * rng.uniform(-1, 1)
        proto.pieces.add(piece=spelling, score=score, type=rng.choice(kinds) if index else Piece.NORMAL)
    return proto


def random_texts(rng, proto):
    fragments = [text.encode() for text in (*LETTERS, *_OTHERS, *(piece.piece for piece in proto.pieces[-20:]))]
    fragments += _NOT_UTF8 * (rng.random() < 0.2)
    # Words come again, further and further into a text, and some are too long for the memo.
    words = [b"".join(rng.choices(fragments, k=rng.choice([1, 2, 3, 5, 8, 60]))) for _ in range(25)]
    words += [rng.choice(fragments) * rng.randrange(200)]
    return [rng.choice([b"", b" "]).join(rng.choices(words, k=rng.choice([0, 1, 2, 30, 700]))) for _ in range(8)]


class ExactBuffers:
    """With no room to spare, and full of what no loop may rely on."""

    def get(self, name, size, dtype):
        return np.full(size, 0xBF, dtype)


def reference_for(proto):
    """From 0.2.2 the library breaks Unigram's ties otherwise than the kernel that SeqIO trains with."""
    if proto.trainer_spec.model_type != TrainerSpec.UNIGRAM:
        return load_processor(proto).encode
    import tensorflow as tf
    import tensorflow_text

    kernel = tensorflow_text.SentencepieceTokenizer(proto.SerializeToString())
    return lambda texts: kernel.tokenize(tf.constant(texts, tf.string)).to_list()


def check(seed):
    """Whether the engine took this seed's model. It must then give the library's ids."""
    rng = random.Random(seed)
    proto = random_model(rng)
    if (model := PieceTable(from_proto(proto), True)).refusal:
        return False
    encoder, encode = Encoder(model), reference_for(proto)
    # A tiny memo is soon full, and its words collide.
    encoder.idle.append((Memo(*rng.choice([(2, 500), (6, 1000), (12, 1 << 16)])), ExactBuffers()))
    for _ in range(3):
        texts = random_texts(rng, proto)
        ids, lengths = encoder(texts)
        expected = encode([text.decode(errors="replace") for text in texts])
        assert [row.tolist() for row in np.split(ids, np.cumsum(lengths))[:-1]] == expected, f"seed {seed}"
    return True


def survives_damage(seed):
    """Rules with random bits flipped have no right ids, but no loop may leave its arrays. Whether any was run."""
    rng = random.Random(seed)
    proto, damaged = random_model(rng), bytearray(rules("own"))
    for _ in range(rng.choice([1, 3, 20])):
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
    proto.normalizer_spec.precompiled_charsmap = bytes(damaged)
    if (model := PieceTable(from_proto(proto), True)).refusal:
        return False
    encoder = Encoder(model)
    encoder.idle.append((Memo(6, 1000), ExactBuffers()))
    with contextlib.suppress(DeclinedError):
        ids, _ = encoder([*random_texts(rng, proto), rng.randbytes(300)])
        assert ((ids >= 0) & (ids < len(proto.pieces))).all()
    return True


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    seeds = range(first, first + count)
    print(sum(map(check, seeds)), sum(map(survives_damage, seeds)))
