"""The config beside a rank file, and a model's file that is no tokenizer."""

import base64
import json

import pytest
import tiktoken

import seqio_vocabs as sv
from seqio_vocabs.tokenizer.formats import files, regexes

RANKS = {bytes([byte]): byte for byte in range(256)} | {b"ke": 256, b"lp": 257}
SPECIAL = {"[BOS]": 258, "[EOS]": 259, "<|im_user|>": 260, "<|im_end|>": 261, "[PAD]": 265}
TEMPLATE = "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}"


def write(folder, special):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in RANKS.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    listed = {id: {"content": name, "special": name != "<|im_user|>"} for name, id in special.items()}
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "pad")}
    config = {"added_tokens_decoder": listed, "chat_template": TEMPLATE, **roles}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("options", [{}, {"special_tokens": {"[BOS]": 258}}])
def test_a_rank_file_gets_its_configs_tokens_and_roles(tmp_path, options):
    vocabulary = sv.load(write(tmp_path, SPECIAL), pattern=regexes.GPT2, **options)
    assert (vocabulary.bos_id, vocabulary.eos_id, vocabulary.as_tokenizer().pad_id) == (258, 259, 265)
    text = "<|im_user|>kelp?<|im_end|><|im_user|>kelp<|im_end|>"
    library = tiktoken.Encoding("t", pat_str=regexes.GPT2, mergeable_ranks=RANKS, special_tokens=SPECIAL)
    messages = [{"role": "user", "content": "kelp?"}, {"role": "assistant", "content": "kelp"}]
    expected = library.encode(text, allowed_special="all")
    assert sv.encode_chat(vocabulary, messages)[0].tolist() == vocabulary.encode_tf(text).numpy().tolist() == expected
    vocabulary.save(tmp_path / "saved")
    assert sv.load(tmp_path / "saved") == vocabulary


def test_another_tokenizers_config_is_refused_unless_the_file_is_named(tmp_path):
    with pytest.raises(sv.UnsupportedError, match=r"gives '\[BOS\]' another id"):
        sv.Tokenizer.load(write(tmp_path, SPECIAL | {"[BOS]": 7}), pattern=regexes.GPT2)
    with pytest.warns(UserWarning, match=r"gives '\[BOS\]' another id"):
        assert sv.Tokenizer.load(tmp_path / "tiktoken.model", pattern=regexes.GPT2).vocab_size == 258


def test_gguf_is_named(tmp_path, monkeypatch):
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0" + b"\0[UNK]" * 20)
    for source, limit in (tmp_path / "model.gguf", 1000), (tmp_path / "model.gguf", 10), (tmp_path, 1000):
        monkeypatch.setattr(files, "MAX_FILE_BYTES", limit)
        with pytest.raises(sv.VocabularyError, match=r"model.gguf is a GGUF model.*base_model"):
            sv.Tokenizer.load(source)
