"""The batched preprocessors, for a hand-written `seqio.Task`."""

from seqio_vocabs.stream.preprocessors import prefix_lm, span_corruption, split_tokens, tokenize

__all__ = ["prefix_lm", "span_corruption", "split_tokens", "tokenize"]
