"""SentencePiece models, in place of SeqIO's class."""

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import Any

import gin
import sentencepiece
import seqio
import tensorflow_text as tf_text

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.layout import LayoutOptions
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.storage import absolute
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import EngineName, TokenizerVocabulary, pick_options
from seqio_vocabs.tokenizer.formats import hub
from seqio_vocabs.tokenizer.formats import sentencepiece as model_format
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles, TokenizerSource, open_files
from seqio_vocabs.tokenizer.formats.reading import detect
from seqio_vocabs.tokenizer.origin import FileOrigin
from seqio_vocabs.tokenizer.tables import Tables
from seqio_vocabs.tokenizer.tokenizer import MAX_DOCUMENT_BYTES


@gin.configurable(module="seqio_vocabs")
class SentencePieceVocabulary(TokenizerVocabulary, seqio.SentencePieceVocabulary):
    """A SentencePiece model, Unigram or BPE. It can replace `seqio.SentencePieceVocabulary`, and gives the same ids.

    Like SeqIO's class, it reads the file on first use. Unlike there, `encode` always equals `encode_tf`, and a sentinel
    that directly follows a word is still one id.

    `load` describes the options `extra_ids`, `reverse_extra_ids`, `extra_tokens`, `sentinels_last`, `t5_start_tokens`,
    `bos_token`, `eos_token`, `pad_token`, `embedding_size`, `engine` and `max_document_bytes`.

    Args:
        sentencepiece_model_file: A .model file, or a folder or a hub name that holds one.
        normalizer_spec_overrides: A `NormalizerSpec` proto, whose fields replace the model's, as in SeqIO.
        use_fast_tokenizer: Use TensorFlow Text's fast kernel. It is ignored for a model that the kernel gets wrong,
            such as any BPE model.
        hack_to_t5_start_tokens: Another name for `t5_start_tokens`.

    Raises:
        VocabularyError: An option is wrong or, on first use, the file is missing, damaged or of another kind.

    Examples:
        >>> import seqio
        >>> path = sv.tasks.DEMO_TOKENIZER
        >>> sv.SentencePieceVocabulary(path, extra_ids=100) == seqio.SentencePieceVocabulary(path, extra_ids=100)
        True
    """

    def __init__(
        self,
        sentencepiece_model_file: TokenizerSource,
        extra_ids: int = 0,
        normalizer_spec_overrides: Any = None,
        reverse_extra_ids: bool = True,
        use_fast_tokenizer: bool = False,
        *,
        hack_to_t5_start_tokens: bool = False,
        extra_tokens: Sequence[str] = (),
        sentinels_last: bool = True,
        t5_start_tokens: bool = False,
        bos_token: str | None = None,
        eos_token: str | None = None,
        pad_token: str | None = None,
        embedding_size: int | None = None,
        engine: EngineName = "auto",
        max_document_bytes: int = MAX_DOCUMENT_BYTES,
    ) -> None:
        t5_start_tokens = t5_start_tokens or hack_to_t5_start_tokens
        source = sentencepiece_model_file
        super().__init__(source.path if isinstance(source, TokenizerFiles) else str(source), **pick_options(locals()))
        self._source = absolute(source) if isinstance(source, str | os.PathLike) and os.path.exists(source) else source
        self._overrides = normalizer_spec_overrides and normalizer_spec_overrides.SerializeToString(deterministic=True)
        self._use_fast_tokenizer = use_fast_tokenizer

    @lazy
    def _files(self) -> TokenizerFiles:
        return open_files(self._source, preferred=("tokenizer.model", "*.model"))

    def __repr__(self) -> str:
        files = vars(self).get("_files")
        name = files.location if files and files.commit else self._name
        return f"{type(self).__name__}({name!r}{self._options.as_arguments()})"

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._source, str) and hub.is_name(self._source):
            # Whoever loads the pickle must get this commit. The name may also be that of a folder that is yet to come.
            with contextlib.suppress(VocabularyError):
                _ = self._files
        return super().__getstate__()

    def _origin(self) -> FileOrigin:
        if (kind := detect(self._files)) != "sentencepiece":
            raise VocabularyError(
                f"{self._files.path} is a {kind} file, not a SentencePiece model.",
                "Use load(), which reads every kind.",
            )
        return FileOrigin(self._files, None, self._overrides, self._use_fast_tokenizer)

    def _rebuilt(self, files: TokenizerFiles) -> TokenizerVocabulary:
        return from_files(files, self._options_for_rebuilding())

    def _stock_fingerprint(self, other: object) -> str | None:
        if not isinstance(other, seqio.SentencePieceVocabulary):
            return None
        return _model_fingerprint(other.sp_model, other._use_fast_tokenizer)

    def load_model(self) -> None:
        """Reads the model now, and not on first use, so that a problem with it shows at once."""
        self._choose_engine()

    @property
    def sentencepiece_model_file(self) -> str:
        """The path or the name that the model was loaded from."""
        return self._name

    @property
    def sp_model(self) -> bytes:
        """The serialized model, with its pieces at this vocabulary's ids."""
        return model_format.model_of(self._core._spec).proto.SerializeToString()

    @property
    def tokenizer(self) -> sentencepiece.SentencePieceProcessor:
        """A `SentencePieceProcessor` for `sp_model`. Unlike `encode`, it finds an extra token only after a space."""
        return self._core._tables.shared(_processor)

    @property
    def tf_tokenizer(self) -> tf_text.SentencepieceTokenizer | tf_text.FastSentencepieceTokenizer:
        """A TensorFlow Text tokenizer for `sp_model`, as SeqIO's class has."""
        if model_format.model_of(self._core._spec).fast_kernel:
            return tf_text.FastSentencepieceTokenizer(self.sp_model)
        return tf_text.SentencepieceTokenizer(self.sp_model)


def from_files(files: TokenizerFiles, options: dict[str, Any]) -> SentencePieceVocabulary:
    """Gives every argument, so that Gin fills in none."""
    return SentencePieceVocabulary(
        files, normalizer_spec_overrides=None, use_fast_tokenizer=False, hack_to_t5_start_tokens=False, **options
    )


def _processor(tables: Tables) -> sentencepiece.SentencePieceProcessor:
    return model_format.load_processor(model_format.model_of(tables.spec).proto)


@functools.lru_cache(4)
def _model_fingerprint(model: bytes, use_fast_tokenizer: bool) -> str | None:
    spec = model_format.from_proto(model_format.ModelProto.FromString(model))
    spec = model_format.with_settings(spec, None, use_fast_tokenizer)
    if use_fast_tokenizer and not model_format.model_of(spec).fast_kernel:
        return None  # SeqIO's class then gives ids that aren't the model's.
    return Tables(spec, LayoutOptions()).fingerprint
