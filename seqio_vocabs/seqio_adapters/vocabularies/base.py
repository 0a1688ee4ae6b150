"""The members that every vocabulary of this package has."""

import abc
from collections.abc import Sequence
from typing import Any

import seqio
import tensorflow as tf

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.layout import round_up_embedding
from seqio_vocabs.tokenizer.padding import PaddedBatches
from seqio_vocabs.tokenizer.tokenizer import Extension


class Vocabulary(seqio.Vocabulary, PaddedBatches):
    """The base class of this package's vocabularies: a `seqio.Vocabulary` with batch methods and a fingerprint.

    Get one from `load`. Every vocabulary is a Gin configurable and is safe to share between threads. Two are equal, and
    have the same hash, if they have the same `fingerprint`. A pickle holds the location and a digest of the tokenizer's
    files, so it is small and notices a changed file.

    `TokenizerVocabulary` describes `encode`, `decode` and the other members of what `load` returns.

    Attributes:
        extension: On the result of `extend`, an `Extension` that says what became of each word. Otherwise None.
    """

    extension: Extension | None = None

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A digest of everything that decides the ids. It doesn't depend on a path, an engine or a library version."""

    def __eq__(self, other: object) -> bool:
        return self.fingerprint == (
            other.fingerprint if isinstance(other, Vocabulary) else self._stock_fingerprint(other)
        )

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def _stock_fingerprint(self, other: object) -> str | None:
        """The fingerprint of `other`, if it is SeqIO's class of this kind."""
        return None

    @property
    def bos_id(self) -> int | None:
        """The id of the token that begins a text (BOS), or None if there is none."""
        return None

    @property
    def bos_token_id(self) -> int | None:
        """`bos_id`, under the name that transformers uses."""
        return self.bos_id

    @property
    def eos_token_id(self) -> int | None:
        """`eos_id`, under the name that transformers uses."""
        return self.eos_id

    @property
    def embedding_size(self) -> int:
        """The number of rows in the model's embedding matrix. It is at least `vocab_size`."""
        return round_up_embedding(self.vocab_size)

    @property
    def num_extra_tokens(self) -> int:
        """The number of tokens in the option `extra_tokens`."""
        return 0

    @property
    def adds_space(self) -> bool:
        """Whether the first word is encoded as if a space came before it."""
        return False

    @property
    def engine(self) -> str:
        """The engine that runs `encode_tf` and `decode_tf`: "graph" or "python". `load` describes them."""
        return "graph"

    def sentinel_id(self, index: int) -> int:
        """Returns the id of the sentinel `<extra_id_N>`, where N is `index`.

        Raises:
            VocabularyError: The vocabulary has no such sentinel.
        """
        raise VocabularyError(
            f"There is no sentinel {index}: the vocabulary has {self.extra_ids}.",
            "Load the vocabulary with a larger extra_ids.",
        )

    def to_source_ids(self, ids: Any) -> Any:
        """Translates this vocabulary's ids to those of the tokenizer's own files.

        The two differ only where tokens were renumbered, as by `t5_start_tokens=True`.

        Args:
            ids: A list, an array or a tensor. An id outside the vocabulary stays as it is.

        Returns:
            The translated ids, again as a list, an array or a tensor.
        """
        return ids

    def from_source_ids(self, ids: Any) -> Any:
        """Translates `ids` of the tokenizer's own files to this vocabulary's. It undoes `to_source_ids`."""
        return ids

    def _encode_many(self, texts: Sequence[Any], parse_special_tokens: bool) -> list[list[int]]:
        return [list(self.encode(text)) for text in texts]

    def _encode(self, s: Any) -> Sequence[int]:
        return self.encode(s)

    def _decode(self, ids: Sequence[int]) -> Any:
        return self.decode(ids)

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        return self.encode_tf(s)

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        return self.decode_tf(ids)
