"""Loads a tokenizer of any kind."""

from collections.abc import Mapping, Sequence
from typing import Any

import gin

from seqio_vocabs.formats.reading import detect
from seqio_vocabs.tokenizer.origin import encoding_for, files_of
from seqio_vocabs.tokenizer.tokenizer import MAX_DOCUMENT_BYTES
from seqio_vocabs.vocabularies.huggingface import HuggingFaceVocabulary
from seqio_vocabs.vocabularies.sentencepiece import SentencePieceVocabulary
from seqio_vocabs.vocabularies.tiktoken import TiktokenVocabulary
from seqio_vocabs.vocabularies.tokenizer import EngineName, TokenizerVocabulary, pick_options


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
    """Loads the tokenizer at a hub name, a folder or a file. Its kind is read from its content.

    Args:
        source: Of a folder or a hub repository with several tokenizer files, tokenizer.json is taken.
        extra_ids: The number of sentinels, `<extra_id_0>` and on. Those that the file has aren't added again.
        reverse_extra_ids: `<extra_id_0>` has the highest of their ids, as T5's span corruption expects.
        extra_tokens: More special tokens, with new ids in this order. One that exists keeps its id.
        sentinels_last: Sentinels come after the extra tokens; False puts them before.
        t5_start_tokens: Moves pad to 0, EOS to 1 and UNK to 2, which SeqIO and T5X take for granted.
        bos_token: Names the token with this role, as do `eos_token` and `pad_token`. A new spelling is added.
        embedding_size: By default the model config's, or else `vocab_size` rounded up to 128.
        engine: "graph" refuses what it can't run exactly. "auto" then takes "python", with a warning.
        max_document_bytes: A longer text is refused.
        encoding: For a tiktoken rank file, as are `pattern` and `special_tokens`. See `TiktokenVocabulary`.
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
