"""Preprocessors for a hand-written `seqio.Task`. They take and give single examples, and work in batches inside."""

from seqio_vocabs.seqio_adapters.stream.preprocessors import prefix_lm, span_corruption, split_tokens, tokenize

__all__ = ["prefix_lm", "span_corruption", "split_tokens", "tokenize"]
