"""Reads the older pairs of files: vocab.json with merges.txt, and BERT's vocab.txt.

They hold only the model. The rest is what transformers gives the class that the config files name.
"""

import io

from seqio_vocabs.core.errors import UnsupportedError, VocabularyError
from seqio_vocabs.core.spec import BPE, AddedToken, Pattern, Roles, Spec, Step, WordPiece, list_tokens
from seqio_vocabs.core.text import spelled_bytes
from seqio_vocabs.tokenizer.formats import regexes
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
from seqio_vocabs.tokenizer.formats.huggingface import check_ids, read_merges, with_cls_and_sep

_GPT2_CLASSES = ("GPT2", "Roberta", "Bart", "Longformer", "CodeGen", "Whisper", "Deberta", "LED")
_BERT_CLASSES = ("Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert")
_BPE_SPECIALS = ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>")


def _lines(data: bytes) -> list[str]:
    # Not splitlines(), which also breaks at U+2028 and others that are tokens.
    return [line.removesuffix("\n") for line in io.StringIO(data.decode("utf-8-sig"), newline=None)]


def _family(files: TokenizerFiles, known: tuple[str, ...]) -> str:
    model_config = files.json("config.json")
    default = "Qwen2" if str(model_config.get("model_type")).startswith("qwen") else known[0]
    name = files.json("tokenizer_config.json").get("tokenizer_class") or model_config.get("tokenizer_class") or default
    family = name.removesuffix("Fast").removesuffix("Tokenizer")
    if family not in known:
        raise UnsupportedError(f"{files.path} doesn't say how {name} splits text.", "Load its tokenizer.json instead.")
    return family


def read_bpe(files: TokenizerFiles) -> Spec:
    if "merges.txt" not in files.contents:
        raise VocabularyError(f"{files.path} needs its merges.txt.", "Put the two in one folder.")
    vocab, config = files.json(files.name), files.json("tokenizer_config.json")
    check_ids(vocab.values(), files.path)
    # No byte-level token holds a space, so one at a line's end can only be an editor's.
    stripped = (line.strip(" \t") for line in _lines(files.contents["merges.txt"]))
    lines = [line for line in stripped if line and not line.startswith("#version")]
    merges = read_merges(lines, vocab, files.path_of("merges.txt"))
    made = {"".join(merge) for merge in merges}
    if "Ġ" not in vocab or any(token.endswith("</w>") or spelled_bytes(token) is None for token in made):
        raise UnsupportedError(f"{files.path} isn't a byte-level BPE.", "Load its tokenizer.json instead.")
    _check_complete(vocab, made, files)
    qwen = _family(files, (*_GPT2_CLASSES, "Qwen2")) == "Qwen2"
    splitters = [Step("PrefixSpace")] if config.get("add_prefix_space") else []
    splitters.append(regexes.split(Pattern(regexes.QWEN2 if qwen else regexes.GPT2)))
    end = vocab.get("<|endoftext|>")
    spec = Spec(
        "tokenizers",
        list_tokens(vocab),
        BPE(vocab, merges, byte_level=True),
        normalizers=(Step("NFC"),) if qwen else (),
        splitters=tuple(splitters),
        decoders=(Step("ByteLevel"),),
        roles=Roles(vocab.get("<pad>"), vocab.get("<s>", end), vocab.get("</s>", end)),
    )
    specials = [token for token in _BPE_SPECIALS if token in vocab and token not in made]
    spec = spec.with_added(AddedToken(vocab[t], t, lstrip=t == "<mask>", normalized=not qwen) for t in specials)
    return with_cls_and_sep(spec, vocab["<s>"], vocab["</s>"], True) if {"<s>", "</s>"} <= set(specials) else spec


def _check_complete(vocab: dict[str, int], made: set[str], files: TokenizerFiles) -> None:
    """A merges.txt that ends early is well-formed, but leaves ordinary tokens that nothing makes."""
    unmade = (token for token in vocab if token not in made and token not in _BPE_SPECIALS and token.strip("Ġ"))
    # Special tokens have no merge either, but they don't start with a space, and aren't two other tokens joined.
    orphans = [
        token
        for token in unmade
        if token.startswith("Ġ") or any(token[:at] in vocab and token[at:] in vocab for at in range(1, len(token)))
    ]
    if orphans:
        raise VocabularyError(
            f"{files.path_of('merges.txt')} is cut off: no merge makes {orphans[0]!r} and {len(orphans) - 1} other "
            "tokens.",
            "Download it again, or load the tokenizer.json.",
        )


def read_wordpiece(files: TokenizerFiles) -> Spec:
    _family(files, _BERT_CLASSES)
    tokens = [line.rstrip() for line in _lines(files.main)]
    while tokens and not tokens[-1]:
        tokens.pop()
    vocab = {token: id for id, token in enumerate(tokens)}
    config = files.json("tokenizer_config.json")
    unk = config["unk_token"] if isinstance(config.get("unk_token"), str) else "[UNK]"
    if unk not in vocab:
        raise VocabularyError(
            f"{files.path} has no line {unk}, so it isn't a whole BERT vocabulary.", "Check the file."
        )
    cased = any(token.isascii() and token.isalpha() and not token.islower() for token in tokens)
    normalizer = {
        "clean_text": True,
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        "strip_accents": config.get("strip_accents"),
        "lowercase": config.get("do_lower_case", not cased),
    }
    spec = Spec(
        "tokenizers",
        list_tokens(vocab),  # Of a line that is repeated, only the last has an id.
        WordPiece(vocab, unk),
        normalizers=(Step("BertNormalizer", normalizer),),
        splitters=(Step("BertPreTokenizer"),),
        decoders=(Step("WordPiece", {"prefix": "##", "cleanup": True}),),
        roles=Roles(pad=vocab.get("[PAD]"), unk=vocab[unk]),
    ).with_added(AddedToken(vocab[t], t) for t in ("[PAD]", unk, "[CLS]", "[SEP]", "[MASK]") if t in vocab)
    return with_cls_and_sep(spec, vocab["[CLS]"], vocab["[SEP]"]) if {"[CLS]", "[SEP]"} <= vocab.keys() else spec
