"""What the pickles of release 0.1.0 name in `seqio_vocabs.data`, which importing.py sends here."""

from typing import Any

import seqio

from seqio_vocabs.converters.classes import DecoderFeatureConverter, EncDecFeatureConverter, LMFeatureConverter
from seqio_vocabs.objectives.chat.objective import Chat
from seqio_vocabs.objectives.denoising import PrefixLM, SpanCorruption
from seqio_vocabs.objectives.lm import LM
from seqio_vocabs.objectives.metrics import exact_match, strip_text
from seqio_vocabs.objectives.text_to_text import TextToText
from seqio_vocabs.recipes import recipe
from seqio_vocabs.recipes.making import selection_for
from seqio_vocabs.registering import registry, task
from seqio_vocabs.registering.registry import add_task, add_ul2_mixture, embedding_size_of, name_of
from seqio_vocabs.sources.part import ReadOptions
from seqio_vocabs.stream.file_source import FileSource as NewFileSource
from seqio_vocabs.stream.preprocessors import prefix_lm, span_corruption, split_tokens, tokenize

__all__ = [
    "LM",
    "BatchedTask",
    "Chat",
    "DecoderFeatureConverter",
    "EncDecFeatureConverter",
    "FileSource",
    "LMFeatureConverter",
    "PrefixLM",
    "Reading",
    "Recipe",
    "SpanCorruption",
    "Template",
    "TextToText",
    "add_task",
    "add_ul2_mixture",
    "embedding_size_of",
    "exact_match",
    "name_of",
    "prefix_lm",
    "span_corruption",
    "split_tokens",
    "strip_text",
    "tokenize",
]


class _State:
    """Takes a pickled object's attributes."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


class Recipe(_State): ...


class FileSource(_State): ...


class Reading(_State): ...


class Template(_State): ...


def BatchedTask(old: Recipe) -> task.BatchedTask:  # noqa: N802
    files, selection = old.source, selection_for(old.objective, old.vocabulary.as_tokenizer())
    if isinstance(files, seqio.DataSource):
        source = registry.open_source(old.name, files, selection, ReadOptions(), None)
    else:
        options = ReadOptions(files.format, files.reading.delimiter, files.reading.quoted, files.skip_bad_records)
        source = NewFileSource(files.patterns, selection, options, files._num_input_examples)
        source.given_patterns = files.given_patterns
    return task.BatchedTask(recipe.Recipe(**{**vars(old), "source": source}))
