"""`seqio-vocabs carry` with vocabularies from Gin files, and from a T5X run's own config.gin."""

import os
from pathlib import Path

import gin
import numpy as np
import pytest
from flax import serialization

import seqio_vocabs as sv
from seqio_vocabs.cli.carry_vocabularies import NamedVocabulary
from seqio_vocabs.cli.gin_vocabulary import find_vocabulary
from tests import tiny
from tests.cache.helpers import ROOT, error_of
from tests.editing.test_carry import random

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LLAMA = "include 'seqio_vocabs/configs/vocabularies/llama.gin'\nTOKENIZER = 'tokenizer.model'\n"
# In the form in which T5X writes it. Nothing that it imports is installed, but for this package.
CONFIG = """
from __gin__ import dynamic_registration
import __main__ as train_script
import seqio_vocabs
from no_such_trainer import models

MODEL = @models.DecoderOnlyModel()
TOKENIZER = 'tokenizer.model'
VOCABULARY = @seqio_vocabs.load()

models.DecoderOnlyModel.vocabulary = %VOCABULARY
seqio_vocabs.load.extra_ids = 100
seqio_vocabs.load.extra_tokens = \\
    ['<kelp>', '<crab>']
seqio_vocabs.load.source = %TOKENIZER
seqio_vocabs.load.t5_start_tokens = True
train_script.train.model = %MODEL
"""
OPTIONS = {"t5_start_tokens": True, "extra_ids": 100, "extra_tokens": ["<kelp>", "<crab>"]}
ROWS = random(640, 4)


@pytest.fixture
def carry(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.rename(tiny.sentencepiece_model(tmp_path), "tokenizer.model")
    Path("run/checkpoint_7").mkdir(parents=True)
    state = {"optimizer": {"target": {"token_embedder": {"embedding": ROWS}}}}
    Path("run/checkpoint_7/checkpoint").write_bytes(serialization.msgpack_serialize(state))
    Path("run/config.gin").write_text(CONFIG)
    return lambda *flags: cli("carry", "run/checkpoint_7", "--output=out", *flags)


def assert_rows_follow_their_tokens(result, source="tokenizer.model"):
    assert result[0] == 0, result[2]
    old = sv.Tokenizer.load(source, **OPTIONS)
    new = sv.Tokenizer.load(source, **OPTIONS | {"extra_tokens": ["<kelp>", "<crab>", "<tide>"]})
    tree = serialization.msgpack_restore(Path("out/checkpoint_7/checkpoint").read_bytes())
    moved = [new.token_to_id(old.id_to_token(id)) for id in range(old.vocab_size)]
    assert moved != list(range(old.vocab_size))
    assert np.array_equal(tree["optimizer"]["target"]["token_embedder"]["embedding"][moved], ROWS[: old.vocab_size])


@pytest.mark.parametrize(
    "flags",
    [
        ["--extra_tokens=<tide>"],
        ["--extra_tokens=<tide>", "--old=tokenizer.model"],
        ["--extra_tokens=<tide>", "--old_options=--t5_start_tokens --extra_ids=100 --extra_tokens=<kelp>,<crab>"],
        ["--extra_tokens=<tide>", "--old_options=--embedding_size=640"],
        ["--new=new.gin"],
        ["--gin_file=llama.gin", "--gin.seqio_vocabs.load.extra_tokens=['<kelp>', '<crab>', '<tide>']"],
    ],
)
def test_the_runs_config_gives_the_old_vocabulary(carry, flags):
    Path("llama.gin").write_text(LLAMA)
    Path("new.gin").write_text("include 'llama.gin'\nload.extra_tokens = ['<kelp>', '<crab>', '<tide>']")
    assert_rows_follow_their_tokens(carry(*flags))


@pytest.mark.parametrize(
    "flags",
    [
        ["--old=tokenizer.model", "--old_options=--extra_ids=100"],
        ["--old_options=--extra_ids=100"],
        ["--old=llama.gin"],
    ],
)
def test_options_against_the_runs_config_are_refused(carry, flags):
    Path("llama.gin").write_text(LLAMA)
    assert "extra_tokens=['<kelp>', '<crab>']" in error_of(carry(*flags, "--extra_tokens=<tide>"))
    assert not Path("out").exists()


def test_a_tokenizer_that_has_moved(carry):
    os.rename("tokenizer.model", "moved.model")
    assert "present location" in error_of(carry("--extra_tokens=<tide>"))
    assert_rows_follow_their_tokens(carry("--extra_tokens=<tide>", "--old=moved.model"), "moved.model")


def test_a_config_runs_no_code(carry):
    Path("run/config.gin").write_text("import os\nVOCABULARY = @os.mkdir()\nos.mkdir.path = 'made'")
    assert "@os.mkdir, which isn't run" in error_of(carry("--extra_tokens=<tide>")) and not Path("made").exists()
    Path("old.gin").write_text(CONFIG, "utf-8-sig", newline="\r\n")
    assert_rows_follow_their_tokens(carry("--extra_tokens=<tide>", "--old=old.gin"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("include 'seqio_vocabs/configs/vocabularies/llama.gin'", "doesn't set TOKENIZER"),
        ("include 'nothing.gin'", "no Gin file nothing.gin"),
        ("include 'new.gin'", "refers to itself"),
        (f"{LLAMA}TOKENIZER = tokenizer.model", "new.gin, line 3"),
        (f"{LLAMA}seqio_vocabs.load.extra_idz = 1", "extra_idz"),
        ("STEPS = 1", "has no vocabulary"),
    ],
)
def test_a_wrong_gin_file(carry, text, message):
    Path("new.gin").write_text(text)
    assert message in error_of(carry("--new=new.gin"))


@pytest.mark.parametrize(
    "text",
    [
        f"include '{ROOT}/configs/vocabularies/molmo.gin'\nTOKENIZER = 'tokenizer.model'",
        "from __gin__ import dynamic_registration\nimport seqio\nVOCABULARY = @seqio.SentencePieceVocabulary()\n"
        "seqio.SentencePieceVocabulary:\n  sentencepiece_model_file = 'tokenizer.model'\n  extra_ids = 3",
        "from __gin__ import dynamic_registration\nimport seqio_vocabs as ours\nVOCABULARY = @a/b/ours.load()\n"
        "ours.load.source = 'tokenizer.model'\na/b/ours.load.extra_ids = 2\na/ours.load.extra_ids = 1\n"
        "b/ours.load.t5_start_tokens = True\nTOKEN = '<kelp>'\na/ours.load.extra_tokens = [%TOKEN]",
    ],
)
def test_the_vocabulary_is_the_one_that_gin_makes(carry, text):
    Path("my.gin").write_text(text)
    maker, source, options = find_vocabulary(["my.gin"])
    found = NamedVocabulary(source, options, maker).tokenizer
    gin.parse_config_file("my.gin")
    made, text = gin.get_bindings("VOCABULARY/gin.macro")["value"], "a crab"
    assert (found.vocab_size, found.eos_id, found.encode(text)) == (made.vocab_size, made.eos_id, made.encode(text))
