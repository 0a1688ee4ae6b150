"""Registers Tasks and Mixtures."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import gin
import seqio

from seqio_vocabs.cache.recipes.making import make_recipe
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.deterministic.views import View
from seqio_vocabs.migrations.streams import NEWEST
from seqio_vocabs.objectives.base import Objective
from seqio_vocabs.objectives.named import ul2_objectives
from seqio_vocabs.seqio_adapters.registering.task import BatchedTask
from seqio_vocabs.seqio_adapters.registering.view_task import task_of
from seqio_vocabs.seqio_adapters.stream.file_source import FileSource
from seqio_vocabs.seqio_adapters.stream.foreign_source import ForeignSource
from seqio_vocabs.seqio_adapters.stream.reading import StreamSource, TaskRecipe
from seqio_vocabs.seqio_adapters.vocabularies.adopting import adopted
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary
from seqio_vocabs.sources.files import Patterns
from seqio_vocabs.sources.part import ReadOptions
from seqio_vocabs.sources.selection import Preprocess, Selection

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
    quoted: bool | None = None,
    skip_bad_records: bool = False,
    parse_special_tokens: bool | Sequence[str] = False,
    allow_id_zero: bool = False,
    shuffle_buffer_size: int | None = None,
    cache_name: str | None = None,
    num_input_examples: Mapping[str, int] | None = None,
    preprocess: Preprocess | Sequence[Preprocess] | None = None,
    keep_fields: Sequence[str] = (),
    stream_version: int = NEWEST.version,
    holdout: float | None = None,
    subset: str | None = None,
    all_files: bool = False,
) -> BatchedTask:
    """Registers a `seqio.Task` that reads records, tokenizes them, and turns them into examples.

    Registering the same Task again returns the first one. Wherever a field is named, the name may be a path, such as
    `meta.body` or `answers.text[0]`. A key that is spelled exactly like the path wins.

    These are the file formats, with their suffixes and what one record is. A file may also be compressed, and end in
    .gz, .zst, .xz or .bz2.

    - "jsonl" (.jsonl, .ndjson, .json): an object on a line.
    - "json" (.json): an object in the file's one array, or an indented object.
    - "text" (.txt, .text): a line.
    - "text_file": a whole file.
    - "csv" and "tsv" (.csv, .tsv): a row under the header.
    - "parquet" (.parquet) and "arrow" (.arrow, .feather): a row. These need the extra `parquet`. Without pandas,
      `preprocess` gets times in microseconds.
    - "tfrecord" (.tfrecord, .tfrecords): a `tf.train.Example`.
    - "array_record" (.array_record, .arrayrecord): the same. It needs the extra `array-record`.
    - "megatron" (.bin beside its .idx) and "flat" (.bin, .npy, .ds): a document's ids, for the objective "tokens".

    Args:
        name: The Task's name in SeqIO's registry.
        source: `{split: pattern}`, where a pattern is a glob (which may hold `**`), a folder or a list, local or in a
            bucket. Or any `seqio.DataSource`, including TFDS. Of a folder or a glob that holds several splits, each
            split gets only its own files.
        vocabulary: Any `seqio.Vocabulary`, usually from `load`. One that is neither this package's nor SeqIO's
            SentencePiece class is called once for each text, and its extra ids are the sentinels.
        objective: An `Objective`, or a name for one with its defaults: "lm", "span_corruption", "prefix_lm",
            "text_to_text", "chat", "preference", "prompts" or "tokens".
        field: The field that holds the text or the messages, in place of the objective's.
        format: One of the formats above. By default each file's suffix decides.
        delimiter: The character between the columns of a CSV or TSV file. By default it is detected, where only one of
            comma, tab, semicolon and bar gives the Task's fields.
        quoted: Whether quotes in a CSV or TSV file enclose a value, or are plain text. By default they enclose one, and
            a TSV file in which that would join several records into one is refused.
        skip_bad_records: Leave out records that can't be used, and count them in `task.counts()`. By default the first
            one stops the run, with its file and line.
        parse_special_tokens: By default, a special token that is spelled in a document stays text. True makes all of
            them tokens, and a list makes only those tokens.
        allow_id_zero: Turn off the checks for id 0. SeqIO's converters and T5X take that id for padding, so they refuse
            a Task in which it is a real token, as GPT-2's "!" is. Data that holds the tokenizer's own padding at id 0
            is refused everywhere.
        shuffle_buffer_size: Also shuffle through a buffer of this many examples, which is slower.
        cache_name: The name of the Task's cache, by default `name`. Tasks with the same tokens can share one cache.
            Each then shuffles it in an order of its own.
        num_input_examples: `{split: number of records}`, for `seqio.mixing_rate_num_examples`. Without it, the records
            are counted once when the number is needed.
        preprocess: A Python function, or a list of them, that takes a record (a dict) and returns a record, several
            records, or None to drop it. It runs before the objective and the cache. If it raises an error, the record
            is a bad record. Its result should depend on the record alone. If it keeps state, as a step that drops
            repeats does, the cache job runs it in one process, and a stream without a cache refuses it.
        keep_fields: Fields that reach the examples, the cache and the metrics unchanged: text, bytes, numbers, and
            lists of those. The first 1,000 records decide each one's type. Floats become float32.
        stream_version: To finish a run whose tf.data iterator an earlier release saved, pass the version that the
            error names when you restore it.
        holdout: A share of the train records, such as 0.01, that becomes the split "validation". A hash of the fields
            that the objective uses decides, so equal records land in the same split, and adding files moves none. All
            that `preprocess` makes of one record lands in one split. The source must be files.
        subset: For a folder whose dataset card lists several subsets (`configs`), the one to read. By default it is the
            card's default.
        all_files: Read every file that a folder or a glob holds, whichever split or subset it belongs to.

    Returns:
        The Task, a `BatchedTask`.

    Raises:
        DataError: An argument is wrong, the vocabulary doesn't suit the objective, or a different Task has this name.

    Examples:
        >>> vocabulary = sv.load(sv.tasks.DEMO_TOKENIZER, t5_start_tokens=True)
        >>> task = sv.add_task("web", {"train": sv.tasks.DEMO_TEXT}, vocabulary, "lm")
        >>> example = next(task.get_dataset({"targets": 128}, shuffle=False).as_numpy_iterator())
        >>> vocabulary.decode(example["targets"])[:19]
        'Twice a day the sea'
    """
    if not isinstance(vocabulary, seqio.Vocabulary):
        raise DataError(
            f"Task {name}: add_task takes a seqio.Vocabulary, not a {type(vocabulary).__name__}.",
            "Pass one from load(), or wrap your own tokenizer in PythonVocabulary.",
        )
    options = ReadOptions(format, delimiter, quoted, skip_bad_records, holdout, subset, all_files)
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
    allowed = ReadOptions(quoted=options.quoted or None, skip_bad_records=can_skip)
    if (options, num_input_examples) != (allowed, None):
        raise DataError(
            f"Task {name}: format, delimiter, quoted, skip_bad_records, holdout, subset, all_files and "
            "num_input_examples are for file patterns.",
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
            "it holds a different object"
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

    Six of them corrupt spans, after the prompt "[NLU]" or "[NLG]". The seventh is a prefix LM, after "[S2S]".

    Args:
        name: The name of the Mixture and of its cache. The Tasks' names begin with it.
        source: As for `add_task`.
        vocabulary: A vocabulary with sentinels, as from `load(..., extra_ids=100)`.
        **options: The other options of `add_task`.

    Returns:
        The `seqio.Mixture`.

    Raises:
        DataError: As for `add_task`, or a different Mixture has this name.

    Examples:
        >>> len(sv.add_ul2_mixture("ul2", {"train": sv.tasks.DEMO_TEXT}, sv.tasks.DEMO_VOCABULARY).tasks)
        7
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
def name_of(task: seqio.Task | seqio.Mixture | View) -> str:
    """Returns the name of `task`, a Task, a Mixture or a View.

    This is for Gin files. T5X wants a name, and evaluating the argument registers the Task first.
    """
    return (task_of(task) if isinstance(task, View) else task).name


@gin.configurable(module="seqio_vocabs")
def embedding_size_of(vocabulary: TokenizerVocabulary) -> int:
    """Returns the `embedding_size` of `vocabulary`. This is for Gin files, to set a network's `vocab_size`."""
    return vocabulary.embedding_size


@gin.configurable(module="seqio_vocabs")
def bos_id_of(vocabulary: TokenizerVocabulary) -> int:
    """Returns the id that goes before a plain document with `vocabulary`, or 0 if none does. This is for Gin files.

    The converters find that by themselves, and then leave a conversation as its template wrote it.
    """
    return vocabulary.as_tokenizer()._framing.document_start or 0


@gin.configurable(module="seqio_vocabs")
def start_of(vocabulary: TokenizerVocabulary) -> str:
    """Returns "bos" if an id goes before a plain document with `vocabulary`, else "first_token". See `bos_id_of`."""
    return "first_token" if vocabulary.as_tokenizer()._framing.document_start is None else "bos"
