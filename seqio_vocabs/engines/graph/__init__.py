"""The graph engine: a tokenizer as stock TensorFlow and TensorFlow Text ops, one file per stage."""

from seqio_vocabs.engines.graph.pipeline import Pipeline
from seqio_vocabs.engines.graph.sentencepiece import SentencePieceGraph
from seqio_vocabs.spec import SentencePiece, Spec

GraphEngine = Pipeline | SentencePieceGraph


def graph_engine(spec: Spec) -> GraphEngine:
    """The engine for a Spec that passed `check_support`."""
    return SentencePieceGraph(spec) if isinstance(spec.model, SentencePiece) else Pipeline(spec)
