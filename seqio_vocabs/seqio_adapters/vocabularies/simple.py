"""SeqIO's two vocabularies without a tokenizer, with the members and guarantees that they lack."""

from collections.abc import Iterable, Sequence
from typing import Any

import gin
import seqio
import tensorflow as tf

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.fingerprint import digest
from seqio_vocabs.core.spec import Roles
from seqio_vocabs.core.text import clean
from seqio_vocabs.graph.id_filter import filter_ids
from seqio_vocabs.graph.rows import Rows, take
from seqio_vocabs.graph.strings import repair
from seqio_vocabs.seqio_adapters.vocabularies.base import Vocabulary
from seqio_vocabs.seqio_adapters.vocabularies.shapes import map_rows, map_strings
from seqio_vocabs.tokenizer.id_filter import IdFilter, as_list
from seqio_vocabs.tokenizer.streaming import StreamDecoder, WindowStream
from seqio_vocabs.tokenizer.tokenizer import MAX_DOCUMENT_BYTES

_no_autograph = tf.autograph.experimental.do_not_convert


@gin.configurable(module="seqio_vocabs")
class UnigramVocabulary(Vocabulary, seqio.UnigramVocabulary):
    """A fixed list of words with one id each. It is SeqIO's class of this name, with ragged inputs and pickling.

    Id 0 is PAD, the words follow from 1, and UNK comes last. It takes none of `load`'s options. Its methods work like
    those of `TokenizerVocabulary`.

    Args:
        unigrams: The words, in the order of their ids.
        split_on_space: Split each text at its spaces. By default a whole text is one word.

    Raises:
        VocabularyError: A word is listed twice, or is "PAD" or "UNK".

    Examples:
        >>> sv.UnigramVocabulary(["crab", "kelp"], split_on_space=True).encode("kelp crab otter")
        [2, 1, 3]
    """

    def __init__(self, unigrams: Sequence[str], split_on_space: bool = False) -> None:
        unigrams = list(unigrams)
        if len({"PAD", "UNK", *unigrams}) < len(unigrams) + 2:
            raise VocabularyError(
                "unigrams holds a word twice, or holds PAD or UNK, which the vocabulary adds itself.",
                "List each word once.",
            )
        with tf.init_scope():
            super().__init__(unigrams, split_on_space)
        roles = Roles(pad=0, unk=self.unk_id)
        self._filters = [IdFilter(self._unigram_by_id, roles, skipped) for skipped in ((), (self.unk_id,))]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._unigram_by_id[1:-1], self._split_on_space)

    def __repr__(self) -> str:
        return f"UnigramVocabulary({self.vocab_size - 2} unigrams, split_on_space={self._split_on_space})"

    @property
    def fingerprint(self) -> str:
        return str(self._stock_fingerprint(self))

    def _stock_fingerprint(self, other: object) -> str | None:
        if not isinstance(other, seqio.UnigramVocabulary):
            return None
        return digest("Unigrams", other._unigram_by_id, other._split_on_space)

    def token_to_id(self, token: str) -> int | None:
        """Returns the id of the word `token`, or None if it isn't listed."""
        return self._id_by_unigram.get(token)

    def id_to_token(self, id: int) -> str | None:
        """Returns the word with this `id`, or None if there is none."""
        return self._unigram_by_id[id] if 0 <= id < self.vocab_size else None

    def _encode_many(self, texts: Sequence[Any], parse_special_tokens: bool) -> list[list[int]]:
        return [self.encode(text, parse_special_tokens) for text in texts]

    def encode(self, s: str | bytes, parse_special_tokens: bool = True) -> list[int]:
        """Returns the ids of the text `s`. With `parse_special_tokens=False`, the word "PAD" becomes UNK."""
        ids = seqio.UnigramVocabulary._encode(self, clean(s, MAX_DOCUMENT_BYTES))
        return ids if parse_special_tokens else [id or self.unk_id for id in ids]

    @_no_autograph
    def encode_tf(self, s: Any, parse_special_tokens: bool = True) -> tf.Tensor | tf.RaggedTensor:
        """Encodes a tensor of strings, `s`. `parse_special_tokens` is as for `encode`."""

        def encode(texts: tf.Tensor) -> Rows:
            texts = repair(texts)
            words = Rows.of(tf.strings.split(texts, " ")) if self._split_on_space else Rows.one_each(texts)
            ids = tf.cast(self._id_by_unigram_tf.lookup(words.values), tf.int32)
            return Rows(ids if parse_special_tokens else tf.where(ids > 0, ids, self.unk_id), words.splits)

        return map_strings(encode, s)

    def decode(self, ids: Iterable[int], truncate_at_eos: bool = True, skip_special_tokens: bool = False) -> str:
        """Returns the words of `ids`, joined by spaces.

        `skip_special_tokens` leaves UNK out. `truncate_at_eos` changes nothing, since there is no EOS.
        """
        return seqio.UnigramVocabulary._decode(self, self._filters[skip_special_tokens](as_list(ids), truncate_at_eos))

    def _decode(self, ids: Iterable[int]) -> str:
        return self.decode(ids, truncate_at_eos=False)

    def _decode_tf(self, ids: Any) -> Any:
        return self.decode_tf(ids, truncate_at_eos=False)

    @_no_autograph
    def decode_tf(self, ids: Any, truncate_at_eos: bool = True, skip_special_tokens: bool = False) -> Any:
        """Decodes a tensor of `ids`. `truncate_at_eos` and `skip_special_tokens` are as for `decode`."""

        def decode(rows: Rows) -> tf.Tensor:
            rows = filter_ids(self._filters[skip_special_tokens], rows, truncate_at_eos)
            words = take(self._unigram_by_id_tf, rows.values)
            return tf.strings.unsorted_segment_join(words, rows.row_ids, rows.nrows, " ")

        return map_rows(decode, ids)

    def stream_decoder(self, truncate_at_eos: bool = True, skip_special_tokens: bool = False) -> StreamDecoder:
        """Returns a `StreamDecoder`. `truncate_at_eos` and `skip_special_tokens` are as for `decode`."""
        return WindowStream(self.decode, self._filters[skip_special_tokens], truncate_at_eos)


@gin.configurable(module="seqio_vocabs")
class PassThroughVocabulary(Vocabulary, seqio.PassThroughVocabulary):
    """For features that hold ids already. It is SeqIO's class of this name, with ragged inputs and a fingerprint.

    It takes none of `load`'s options.

    Args:
        size: The number of ids.
        eos_id: The id that ends a sequence, if there is one.

    Raises:
        VocabularyError: `eos_id` isn't below `size`.
    """

    def __init__(self, size: int, eos_id: int | None = None) -> None:
        if eos_id is not None and not 0 <= eos_id < size:
            raise VocabularyError(f"eos_id={eos_id} isn't one of {size} ids.", "Pass a larger size.")
        super().__init__(size, eos_id)

    def __repr__(self) -> str:
        return str(self)

    @property
    def fingerprint(self) -> str:
        return str(self._stock_fingerprint(self))

    def _stock_fingerprint(self, other: object) -> str | None:
        return (
            digest("PassThrough", other.size, other.eos_id) if isinstance(other, seqio.PassThroughVocabulary) else None
        )

    def encode(self, s: Any, parse_special_tokens: bool = True) -> Any:
        """Returns the ids `s` unchanged. `parse_special_tokens` has no effect."""
        return s

    def encode_tf(self, s: Any, parse_special_tokens: bool = True) -> Any:
        """Returns the tensor `s` unchanged. `parse_special_tokens` has no effect."""
        return s

    def decode(self, ids: Iterable[int], truncate_at_eos: bool = True) -> list[int]:
        """Returns `ids` as a list. With `truncate_at_eos`, the first EOS is the list's last id."""
        ids = as_list(ids)
        return ids[: ids.index(self.eos_id) + 1] if truncate_at_eos and self.eos_id in ids else ids

    @_no_autograph
    def decode_tf(self, ids: Any, truncate_at_eos: bool = True) -> Any:
        """Returns `ids` in the same shape. With `truncate_at_eos`, all after the first EOS becomes 0."""
        if self.eos_id is None or not truncate_at_eos:
            return ids
        after_eos = tf.cumsum(tf.cast(tf.equal(ids, self.eos_id), tf.int32), axis=-1, exclusive=True)
        return ids * tf.cast(tf.equal(after_eos, 0), ids.dtype if hasattr(ids, "dtype") else tf.int32)
