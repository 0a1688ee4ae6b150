"""Loads a tokenizer of any kind."""

from collections.abc import Mapping, Sequence
from typing import Any

import gin

from seqio_vocabs.seqio_adapters.vocabularies.huggingface import HuggingFaceVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.sentencepiece import SentencePieceVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.tiktoken import TiktokenVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import EngineName, TokenizerVocabulary, pick_options
from seqio_vocabs.tokenizer.formats.reading import detect
from seqio_vocabs.tokenizer.origin import encoding_for, files_of
from seqio_vocabs.tokenizer.tokenizer import MAX_DOCUMENT_BYTES


@gin.configurable(module="seqio_vocabs")
def load(
    source: Any,
    *,
    extra_ids: int = 0,
    reverse_extra_ids: bool = True,
    extra_tokens: Sequence[str] = (),
    sentinels_last: bool = True,
    t5_start_tokens: bool = False,
    bos_token: str | None = None,
    eos_token: str | None = None,
    pad_token: str | None = None,
    embedding_size: int | None = None,
    engine: EngineName = "auto",
    max_document_bytes: int = MAX_DOCUMENT_BYTES,
    encoding: str | None = None,
    pattern: str | None = None,
    special_tokens: Mapping[str, int] | None = None,
) -> TokenizerVocabulary:
    """Loads a tokenizer of any kind as a `seqio.Vocabulary`.

    It reads SentencePiece models, tokenizer.json, vocab.json with merges.txt, BERT's vocab.txt, tiktoken rank files and
    tekken.json, and tells them apart by their content. Config files beside the tokenizer add their special tokens and
    chat templates. It runs no code that comes with the tokenizer, and writes nothing beside it.

    By default every token keeps the id that its own library gives it. Only `t5_start_tokens=True` renumbers tokens.

    Args:
        source: A hub name (`owner/name`, or `owner/name/subfolder@revision`); a folder or a file, local or in a bucket;
            or a tokenizer object of tokenizers or transformers. Of a folder with several tokenizer files,
            tokenizer.json is taken. A folder that `save` wrote loads as what was saved.
        extra_ids: The number of sentinels, `<extra_id_0>`, `<extra_id_1>` and so on, which span corruption needs. Those
            that the file already has aren't added again.
        reverse_extra_ids: Give `<extra_id_0>` the highest of the sentinels' ids, as T5 does.
        extra_tokens: More special tokens, which get new ids in this order. One that exists already keeps its id.
        sentinels_last: Put the sentinels after the extra tokens. False puts them before, as Molmo's checkpoints have
            them.
        t5_start_tokens: Renumber as few tokens as possible so that padding is 0, EOS is 1 and any UNK is 2, which SeqIO
            and T5X take for granted. Without a pad token of its own, 0 is a SentencePiece model's BOS, or else a new
            `<|pad|>`. The displaced tokens take the freed ids, and then new ones. If any id changes, a pretrained
            checkpoint must be converted with `seqio-vocabs carry` or `carry_embedding`.
        bos_token: The token that begins a text, in place of the one that the files name. A new spelling is added.
        eos_token: The same, for the token that ends a text.
        pad_token: The same, for padding.
        embedding_size: The number of rows in the model's embedding matrix. By default it is that of the model's config,
            or else `vocab_size` rounded up to a multiple of 128.
        engine: What runs `encode_tf` and `decode_tf`. All engines give the same ids. "graph" uses only stock TensorFlow
            and TensorFlow Text ops, so it works on tf.data service and in a SavedModel, and refuses a tokenizer that it
            can't run exactly. "python" calls the tokenizer's own library once for each batch. "auto" takes "graph" if
            it can, and otherwise "python", with a warning that names the unsupported part.
        max_document_bytes: The longest text that is accepted, by default 32 MiB.
        encoding: For a tiktoken rank file, the name of its encoding: "gpt2", "cl100k_base", "o200k_base",
            "o200k_harmony" (gpt-oss), "llama3", "llama4" or "qwen2".
        pattern: For a rank file, the regular expression that splits a text into words, in place of the encoding's.
        special_tokens: For a rank file, `{spelling: id}`, in place of the encoding's.

    Returns:
        A `SentencePieceVocabulary`, a `HuggingFaceVocabulary` or a `TiktokenVocabulary`. `TokenizerVocabulary` and
        `Vocabulary` describe their members.

    Raises:
        UnsupportedError: A part of the tokenizer can't be reproduced exactly.
        VocabularyError: The files are missing or damaged, or an option is wrong.

    Examples:
        >>> vocabulary = sv.load(sv.tasks.DEMO_TOKENIZER, extra_ids=100, t5_start_tokens=True)
        >>> vocabulary.decode(vocabulary.encode("the shore crab"))
        'the shore crab'
        >>> vocabulary.pad_id, vocabulary.eos_id, vocabulary.sentinel_id(0) == vocabulary.vocab_size - 1
        (0, 1, True)
    """
    options = pick_options(locals())
    files = files_of(source)
    kind = detect(files)
    if kind in ("tiktoken", "tekken"):
        return TiktokenVocabulary(files, encoding, pattern=pattern, special_tokens=special_tokens, **options)
    encoding_for(files, encoding, pattern, special_tokens)
    if kind != "sentencepiece":
        return HuggingFaceVocabulary(files, **options)
    vocabulary = SentencePieceVocabulary(files, **options)
    vocabulary.load_model()
    return vocabulary
