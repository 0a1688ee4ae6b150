"""Registers Tasks and Mixtures."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import gin
import seqio

from seqio_vocabs.data.foreign_sources import describe
from seqio_vocabs.data.objectives import OBJECTIVES, Objective, PrefixLM, SpanCorruption, TextToText
from seqio_vocabs.data.readers import Reading
from seqio_vocabs.data.records import BadRecord
from seqio_vocabs.data.sources import FileSource, Patterns
from seqio_vocabs.data.task import ID_ZERO_MEND, BatchedTask, Recipe
from seqio_vocabs.errors import DataError
from seqio_vocabs.vocabularies.tokenizer import TokenizerVocabulary

DataSource: TypeAlias = Mapping[str, Patterns] | seqio.DataSource

# UL2's denoisers (Tay et al., 2022, table 1): regular, extreme and sequential, each after its mode's prompt.
_UL2_SPANS = (
    ("[NLU]", 3, 0.15),
    ("[NLU]", 8, 0.15),
    *(("[NLG]", *x) for x in ((3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5))),
)


@gin.configurable(module="seqio_vocabs")
def add_task(
    name: str,
    source: DataSource,
    vocabulary: TokenizerVocabulary,
    objective: Objective | str,
    *,
    field: str | None = None,
    format: str | None = None,
    delimiter: str | None = None,
    quoted: bool = True,
    skip_bad_records: bool = False,
    parse_special_tokens: bool = False,
    allow_id_zero: bool = False,
    shuffle_buffer_size: int | None = None,
    cache_name: str | None = None,
    num_input_examples: Mapping[str, int] | None = None,
) -> BatchedTask:
    """Registers and returns a `seqio.Task`. Registering the same Task again returns the first.

    Args:
        source: `{split: file pattern}`, where a pattern may also be a folder or a list, or any `seqio.DataSource`.
        objective: An objective, or for its defaults "lm", "span_corruption", "prefix_lm", "text_to_text" or "chat".
        field: The field with the text or the messages, in place of the objective's.
        format: "jsonl", "text" (a document per line), "text_file" (one per file), "csv", "tsv", "parquet" or
            "tfrecord". By default the file's suffix says. gzip and zstd go by suffix.
        delimiter: For CSV and TSV. With `quoted=False`, their quotes are plain text.
        skip_bad_records: Leave bad records out, and count them in `task.counts()`, instead of stopping.
        parse_special_tokens: A document that spells a special token gets that token.
        allow_id_zero: Let id 0 be a real token. Only this package's feature converters cope, and T5X doesn't.
        shuffle_buffer_size: Also shuffle through a buffer of this many examples, which is slower.
        cache_name: Read and write the cache of this name, so that Tasks with the same tokens can share one.
        num_input_examples: The records in each split of the files, for `seqio.mixing_rate_num_examples`.
    """
    if not isinstance(vocabulary, TokenizerVocabulary):
        raise DataError(
            f"Task {name}: add_task takes a vocabulary from load() or a PythonVocabulary, not a "
            f"{type(vocabulary).__name__}. For that, write a seqio.Task with seqio_vocabs.preprocessors."
        )
    objective = _chosen(objective, field)
    file_options = (format, delimiter, quoted, skip_bad_records, num_input_examples)
    if isinstance(source, seqio.DataSource):
        if file_options != (None, None, True, False, None):
            raise DataError(
                f"Task {name}: format, delimiter, quoted, skip_bad_records and num_input_examples are only for "
                "file patterns."
            )
    elif not isinstance(source, Mapping) or not source:
        raise DataError(f"Task {name}: the source is {source!r}. Pass {{'train': PATTERN}} or a seqio.DataSource.")

    def opened(objective: Objective) -> seqio.DataSource:
        if isinstance(source, seqio.DataSource):
            return source
        reading = Reading(objective._fields(), delimiter, quoted, objective._record_check(vocabulary))
        return FileSource(source, reading, format, skip_bad_records, num_input_examples)

    if isinstance(objective, TextToText) and objective.ragged is None:
        objective = dataclasses.replace(objective, ragged=_list_fields(opened(objective), objective))
    recipe = Recipe(
        name,
        opened(objective),
        vocabulary,
        objective,
        parse_special_tokens,
        allow_id_zero,
        shuffle_buffer_size,
        cache_name or name,
    )
    if not allow_id_zero and _uses_id_zero(vocabulary, parse_special_tokens):
        raise DataError(f"Task {name}: {vocabulary.id_to_token(0)!r} has id 0 in {vocabulary}. {ID_ZERO_MEND}")
    if name not in seqio.TaskRegistry.names():
        seqio.TaskRegistry.add_provider(name, BatchedTask(recipe))
    task = seqio.TaskRegistry.get(name)
    old = _settings(task.recipe) if isinstance(task, BatchedTask) else {}
    if differing := [key for key, value in _settings(recipe).items() if key not in old or old[key] != value]:
        what = f"another {' and '.join(differing)}" if old else "SeqIO's own class"
        raise DataError(f"A Task named {name} is already registered, with {what}. Choose another name.")
    return task


def _chosen(objective: Objective | str, field: str | None) -> Objective:
    if isinstance(objective, str) and objective in OBJECTIVES:
        objective = OBJECTIVES[objective]()
    if not isinstance(objective, Objective):
        raise DataError(
            f"There is no objective {objective!r}. Pass one of {', '.join(OBJECTIVES)}, or an object such as LM()."
        )
    if field is None:
        return objective
    if isinstance(objective, TextToText):
        raise DataError(
            "text_to_text has two fields. Name them as in TextToText(inputs='{question}', targets='{answer}')."
        )
    return dataclasses.replace(objective, field=field)  # type: ignore[call-arg]


def _list_fields(source: seqio.DataSource, objective: Objective) -> tuple[str, ...]:
    split = source.splits[0]
    if not isinstance(source, FileSource):
        if isinstance(source, seqio.TfdsDataSource):  # Opening it may download, which registering must not.
            return ()
        specs = source.get_dataset(split=split, shuffle=False).element_spec
        ranks = {name: getattr(spec, "shape", ()) for name, spec in specs.items()} if isinstance(specs, Mapping) else {}
        return tuple(name for name in objective._fields() if len(ranks.get(name, ())) == 1)
    try:
        record = source.first_record(split)
    except (DataError, BadRecord):
        return ()  # Reading reports it, and a host that only reads the cache may not have the files.
    return tuple(
        name for name in objective._fields() if isinstance(record, dict) and isinstance(record.get(name), list)
    )


def _uses_id_zero(vocabulary: TokenizerVocabulary, parse_special_tokens: bool) -> bool:
    inserted = [vocabulary.eos_id, *map(vocabulary.sentinel_id, range(vocabulary.extra_ids))]
    # No layout moves the pad token from 0, so a text that spells it is refused when it is met.
    return 0 in inserted or vocabulary._can_give(0, parse_special_tokens and vocabulary.pad_id != 0)


def _settings(recipe: Recipe) -> dict[str, Any]:
    source = recipe.source
    described = (
        (source.patterns, source.reading, source.format, source.skip_bad_records)
        if isinstance(source, FileSource)
        else describe(source)
    )
    return {
        **vars(recipe),
        "source": described,
        "objective": (type(recipe.objective).__name__, describe(vars(recipe.objective))),
    }


@gin.configurable(module="seqio_vocabs")
def add_ul2_mixture(name: str, source: DataSource, vocabulary: TokenizerVocabulary, **options: Any) -> seqio.Mixture:
    """Registers UL2's mixture of denoisers: seven Tasks at equal rates, which share one cache.

    `options` are those of `add_task`.
    """
    objectives: dict[str, Objective] = {
        f"{name}_span{length}_noise{round(100 * density)}": SpanCorruption("text", density, length, prompt, True)
        for prompt, length, density in _UL2_SPANS
    }
    objectives[f"{name}_prefix"] = PrefixLM("text", "[S2S]", 0.25)
    options = {"cache_name": name, **options}
    tasks = [add_task(task, source, vocabulary, objective, **options) for task, objective in objectives.items()]
    if name not in seqio.MixtureRegistry.names():
        seqio.MixtureRegistry.add(name, tasks, default_rate=1.0)
    mixture = seqio.MixtureRegistry.get(name)
    if set(mixture.tasks) != set(tasks):
        raise DataError(f"Another Mixture named {name} is already registered. Choose another name.")
    return mixture


@gin.configurable(module="seqio_vocabs")
def name_of(task: seqio.Task | seqio.Mixture) -> str:
    """For Gin: T5X wants a Task's name, and evaluating this registers the Task first."""
    return task.name


@gin.configurable(module="seqio_vocabs")
def embedding_size_of(vocabulary: TokenizerVocabulary) -> int:
    """For Gin: a network's `vocab_size`."""
    return vocabulary.embedding_size
