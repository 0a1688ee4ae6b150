"""Checks the arguments of a Task, and makes its `Recipe`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.cache.recipes.recipe import ABSENT, Recipe, SourceT, VocabularyT, describe_code
from seqio_vocabs.core.errors import DataError, expected_errors
from seqio_vocabs.core.identity.comparing import Settings
from seqio_vocabs.migrations.streams import NEWEST, rules_of, with_defaults_of
from seqio_vocabs.objectives.base import Objective
from seqio_vocabs.objectives.encoding import encodes_in_graph
from seqio_vocabs.objectives.fitting import TOO_LONG
from seqio_vocabs.objectives.named import objective_of
from seqio_vocabs.objectives.text_to_text import TextToText
from seqio_vocabs.objectives.tokens import Tokens
from seqio_vocabs.sources.selection import IdField, Preprocess, Selection
from seqio_vocabs.sources.source import Source
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


def make_recipe(
    name: str,
    open_source: Callable[[Selection], SourceT],
    vocabulary: VocabularyT,
    objective: Objective | str,
    *,
    field: str | None = None,
    parse_special_tokens: bool | Sequence[str] = False,
    allow_id_zero: bool = False,
    shuffle_buffer_size: int | None = None,
    cache_name: str | None = None,
    preprocess: Preprocess | Sequence[Preprocess] | None = None,
    keep_fields: Sequence[str] = (),
    stream_version: int = NEWEST.version,
    cache_dirs: Sequence[str] = (),
) -> Recipe[SourceT, VocabularyT]:
    """Takes the options of `add_task`. On a host without the data, a cache in `cache_dirs` says what that is like."""
    stream = rules_of(stream_version, name)
    objective = with_defaults_of(stream, _chosen(objective, field))
    steps, kept = _steps(name, preprocess), tuple([keep_fields] if isinstance(keep_fields, str) else keep_fields)
    tokenizer = vocabulary.as_tokenizer().parsing(parse_special_tokens)
    parsed = tuple(sorted(tokenizer.kept_markers)) or tokenizer.parses_special_tokens

    def opened(objective: Objective) -> SourceT:
        selection = selection_for(objective, tokenizer, steps, kept)
        return open_source(dataclasses.replace(selection, is_corrected=stream.corrects_records))

    objective, has_seen_data, code_at_start = _fitted(objective, opened(objective))
    if not has_seen_data and isinstance(objective, Tokens):
        objective = objective._fitted_to_cache(finding.cached_settings([cache_name or name, name], cache_dirs))
    _check_features(name, objective, tokenizer, kept)
    return Recipe(
        name=name,
        source=opened(objective),
        vocabulary=vocabulary,
        objective=objective,
        parse_special_tokens=parsed,
        allow_id_zero=allow_id_zero,
        shuffle_buffer_size=shuffle_buffer_size,
        cache_name=cache_name or name,
        stream=stream,
        has_seen_data=has_seen_data,
        code_at_start=code_at_start,
    )


def id_zero_error(task_name: str, tokenizer: Tokenizer) -> DataError:
    """For data that turns out to hold id 0, where that would be taken for padding."""
    fix = (
        "Give the vocabulary a new pad_token." if tokenizer.pad_id == 0 else "Give the vocabulary t5_start_tokens=True."
    )
    cause = f"Task {task_name}: the data holds {tokenizer.id_to_token(0)}, id 0, which would be taken for padding."
    return DataError(cause, fix)


def selection_for(
    objective: Objective, tokenizer: Tokenizer, steps: tuple[Preprocess, ...] = (), kept: tuple[str, ...] = ()
) -> Selection:
    in_python = not encodes_in_graph(objective, tokenizer)
    ids = None
    if isinstance(objective, Tokens):
        is_plain = type(objective) is Tokens and not objective._is_sequence(tokenizer)
        ids = IdField(objective.field, tokenizer.vocab_size, tokenizer.eos_id, is_plain)
    later = objective._later_fields()
    return Selection(objective.fields(), steps, kept, tokenizer.max_document_bytes, in_python, later, id_field=ids)


def _chosen(objective: Objective | str, field: str | None) -> Objective:
    objective = objective_of(objective)
    if field is None:
        return objective
    if isinstance(objective, TextToText):
        raise DataError(
            "The option field doesn't apply to text_to_text, which has two fields.",
            "Name them as in TextToText(inputs='{question}', targets='{answer}').",
        )
    if not dataclasses.is_dataclass(objective) or not hasattr(objective, "field"):
        raise DataError(
            f"The option field doesn't apply to {type(objective).__name__}, which has no single field to replace.",
            "Name the fields in the objective's own arguments.",
        )
    return dataclasses.replace(objective, field=field)


def _steps(name: str, preprocess: Preprocess | Sequence[Preprocess] | None) -> tuple[Preprocess, ...]:
    steps = () if preprocess is None else tuple(preprocess) if isinstance(preprocess, list | tuple) else (preprocess,)
    if not all(map(callable, steps)):
        raise DataError(
            f"Task {name}: preprocess is {preprocess!r}.",
            "Pass a function or a list of functions. In Gin, write each as @name.",
        )
    return steps


def _fitted(objective: Objective, source: Source) -> tuple[Objective, bool, Settings]:
    """The objective as its first records make it; whether they could be read; and the recipe's `code_at_start`."""
    has_seen_data, before = True, {}

    def settings() -> Settings:
        return {name: value for part in describe_code(source) for name, value in part.settings.items()}

    def records() -> Iterator[dict[str, Any]]:
        nonlocal has_seen_data
        before.update(settings())
        try:
            yield from source.outline()
        except expected_errors():
            has_seen_data = False  # Reading reports it, and a host that only reads the cache may not have the files.

    objective = objective.fitted_to(records())
    after = settings() if before else {}
    changed = (name for name in before | after if before.get(name, ABSENT) != after.get(name, ABSENT))
    return objective, has_seen_data, {name: before.get(name, ABSENT) for name in changed}


def _check_features(name: str, objective: Objective, tokenizer: Tokenizer, kept: Sequence[str]) -> None:
    if objective.too_long not in TOO_LONG:
        raise DataError(f"Task {name}: too_long is {objective.too_long!r}.", f"Pass one of {', '.join(TOO_LONG)}.")
    if taken := sorted({*objective.features(tokenizer), *objective.encoded_features(tokenizer)} & set(kept)):
        raise DataError(
            f'Task {name}: the kept field "{taken[0]}" has the name of a feature.',
            "Copy it to a field of another name with preprocess, and keep that one.",
        )
