"""Registers Tasks and Mixtures."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import gin
import seqio

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.identity import comparing
from seqio_vocabs.objectives.base import Objective
from seqio_vocabs.objectives.named import ul2_objectives
from seqio_vocabs.recipes.making import make_recipe
from seqio_vocabs.recipes.recipe import STREAM_VERSIONS
from seqio_vocabs.registering.task import BatchedTask
from seqio_vocabs.sources.files import Patterns
from seqio_vocabs.sources.part import ReadOptions
from seqio_vocabs.sources.selection import Selection, Step
from seqio_vocabs.stream.file_source import FileSource
from seqio_vocabs.stream.foreign_source import ForeignSource
from seqio_vocabs.stream.reading import StreamSource, TaskRecipe
from seqio_vocabs.vocabularies.adopting import adopted
from seqio_vocabs.vocabularies.tokenizer import TokenizerVocabulary

DataSource: TypeAlias = Mapping[str, Patterns] | seqio.DataSource


@gin.configurable(module="seqio_vocabs")
def add_task(
    name: str,
    source: DataSource,
    vocabulary: seqio.Vocabulary,
    objective: Objective | str,
    *,
    field: str | None = None,
    format: str | None = None,
    delimiter: str | None = None,
    quoted: bool = True,
    skip_bad_records: bool = False,
    parse_special_tokens: bool | Sequence[str] = False,
    allow_id_zero: bool = False,
    shuffle_buffer_size: int | None = None,
    cache_name: str | None = None,
    num_input_examples: Mapping[str, int] | None = None,
    preprocess: Step | Sequence[Step] | None = None,
    keep_fields: Sequence[str] = (),
    stream_version: int = STREAM_VERSIONS[-1],
    holdout: float | None = None,
) -> BatchedTask:
    """Registers and returns a `seqio.Task`. Registering the same Task again returns the first.

    Args:
        source: `{split: file pattern}`, where a pattern may also be a folder or a list, or any `seqio.DataSource`.
        objective: An objective, or for its defaults "lm", "span_corruption", "prefix_lm", "text_to_text", "chat",
            "preference", "prompts" or "tokens".
        field: The field with the text or the messages, in place of the objective's.
        format: "jsonl", "json", "text" (a document per line), "text_file" (one per file), "csv", "tsv", "parquet",
            "arrow", "tfrecord" or "array_record". By default the file's suffix says, as it does for compression.
        delimiter: For CSV and TSV. With `quoted=False`, their quotes are plain text.
        skip_bad_records: Leave bad records out, and count them in `task.counts()`, instead of stopping.
        parse_special_tokens: A document that spells a special token gets that token. A list names the tokens for which
            that holds.
        allow_id_zero: Let id 0 be a real token. Only this package's feature converters cope, and T5X doesn't.
        shuffle_buffer_size: Also shuffle through a buffer of this many examples, which is slower.
        cache_name: Read and write the cache of this name, so that Tasks with the same tokens can share one.
        num_input_examples: The records in each split of the files, for `seqio.mixing_rate_num_examples`.
        preprocess: A function, or a list of them, from a record (a dict) to a record, several, or None to drop it.
        keep_fields: Fields that reach the examples, the cache and the metrics unchanged.
        stream_version: 1 reads in the order of release 0.1.0, to finish a run whose iterator that release saved.
        holdout: A share of the train records, such as 0.01, that becomes the split "validation". A hash of the fields
            that the objective uses decides, so equal records fall on one side, and adding files moves none.
    """
    if not isinstance(vocabulary, seqio.Vocabulary):
        raise DataError(
            f"Task {name}: add_task takes a seqio.Vocabulary, not a {type(vocabulary).__name__}.",
            "Pass one from load(), or wrap your own tokenizer in PythonVocabulary.",
        )
    options = ReadOptions(format, delimiter, quoted, skip_bad_records, holdout)
    recipe = make_recipe(
        name,
        lambda selection: open_source(name, source, selection, options, num_input_examples),
        adopted(vocabulary),
        objective,
        field=field,
        parse_special_tokens=parse_special_tokens,
        allow_id_zero=allow_id_zero,
        shuffle_buffer_size=shuffle_buffer_size,
        cache_name=cache_name,
        preprocess=preprocess,
        keep_fields=keep_fields,
        stream_version=stream_version,
        cache_dirs=seqio.get_global_cache_dirs(),
    )
    return _registered(recipe)


def open_source(
    name: str,
    source: DataSource,
    selection: Selection,
    options: ReadOptions,
    num_input_examples: Mapping[str, int] | None,
) -> StreamSource:
    if isinstance(source, Mapping) and source:
        return FileSource(source, selection, options, num_input_examples)
    if not isinstance(source, seqio.DataSource):
        raise DataError(f"Task {name}: the source is {source!r}.", "Pass {'train': PATTERN} or a seqio.DataSource.")
    can_skip = options.skip_bad_records and not selection.is_plain
    if (options, num_input_examples) != (ReadOptions(skip_bad_records=can_skip), None):
        raise DataError(
            f"Task {name}: format, delimiter, quoted, skip_bad_records, holdout and num_input_examples are for "
            "file patterns.",
            "Leave them out.",
        )
    return ForeignSource(source, selection, name, can_skip)


def _registered(recipe: TaskRecipe) -> BatchedTask:
    if recipe.name not in seqio.TaskRegistry.names():
        seqio.TaskRegistry.add_provider(recipe.name, task := BatchedTask(recipe))
        return task
    task = seqio.TaskRegistry.get(recipe.name)
    if not isinstance(task, BatchedTask):
        raise DataError(
            f"A Task named {recipe.name} is already registered, with SeqIO's own class.", "Choose another name."
        )
    if differences := _differences(task.recipe, recipe):
        clauses = comparing.listed([clause for found in differences.values() for clause in found])
        raise DataError(
            f"A Task named {recipe.name} is already registered, with another {' and '.join(differences)}: {clauses}.",
            "Choose another name.",
        )
    return task


def _differences(old: TaskRecipe, new: TaskRecipe) -> dict[str, list[str]]:
    """By the argument of `add_task`, what differs in it."""
    then, now = vars(old.identity()), vars(new.identity())
    arguments = inspect.signature(add_task).parameters
    found: dict[str, list[str]] = {}
    for part in (part for part in then if then[part] != now[part]):
        if part == "vocabulary":
            found[part] = [f"it was {old.vocabulary} and is {new.vocabulary}"]
            continue
        for clause in comparing.differences(comparing.as_json(then[part].settings), now[part].settings) or [
            "an object in it is another"
        ]:
            name = "source" if part.startswith("source") else re.split("[ .]", clause)[0]
            found.setdefault(name if name in arguments else "objective", []).append(clause)
    # The user's objects may have changed by running since, and are still the same ones.
    if old.source.selection.preprocess == new.source.selection.preprocess:
        found.pop("preprocess", None)
    if old.source.data_source is new.source.data_source:
        found.pop("source", None)
    return found


@gin.configurable(module="seqio_vocabs")
def add_ul2_mixture(name: str, source: DataSource, vocabulary: TokenizerVocabulary, **options: Any) -> seqio.Mixture:
    """Registers UL2's mixture of denoisers: seven Tasks at equal rates, which share one cache.

    `options` are those of `add_task`.
    """
    objectives = ul2_objectives(name)
    options = {"cache_name": name, **options}
    tasks = [add_task(task, source, vocabulary, objective, **options) for task, objective in objectives.items()]
    if name not in seqio.MixtureRegistry.names():
        seqio.MixtureRegistry.add(name, tasks, default_rate=1.0)
    mixture = seqio.MixtureRegistry.get(name)
    if set(mixture.tasks) != set(tasks):
        raise DataError(f"Another Mixture named {name} is already registered.", "Choose another name.")
    return mixture


@gin.configurable(module="seqio_vocabs")
def name_of(task: seqio.Task | seqio.Mixture) -> str:
    """For Gin: T5X wants a Task's name, and evaluating this registers the Task first."""
    return task.name


@gin.configurable(module="seqio_vocabs")
def embedding_size_of(vocabulary: TokenizerVocabulary) -> int:
    """For Gin: a network's `vocab_size`."""
    return vocabulary.embedding_size


@gin.configurable(module="seqio_vocabs")
def bos_id_of(vocabulary: TokenizerVocabulary) -> int:
    """For Gin: a converter's `bos_id` for a pretrained model. It is 0 for one that has no BOS."""
    return vocabulary.bos_id or 0


@gin.configurable(module="seqio_vocabs")
def start_of(vocabulary: TokenizerVocabulary) -> str:
    """For Gin: a converter's `start` for a pretrained model, which has seen nothing but its own BOS before a text."""
    return "first_token" if vocabulary.bos_id is None else "bos"
