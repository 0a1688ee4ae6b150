"""Registers the Tasks that a command's flags describe: by `--vocab` and `--data`, by Gin, or by `--module_import`."""

import argparse
import importlib
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqio_vocabs.cli import flags
from seqio_vocabs.core.errors import DataError, recover

if TYPE_CHECKING:
    import seqio

    from seqio_vocabs.cache.recipes.recipe import Recipe
    from seqio_vocabs.objectives.base import Objective

_OBJECTIVES = "lm span_corruption prefix_lm ul2 text_to_text chat preference prompts tokens"
_RECIPE_OPTIONS = "parse_special_tokens allow_id_zero field keep_fields"
_READ_OPTIONS = "format delimiter quoted skip_bad_records holdout subset all_files"
_ADD_TASK_OPTIONS = f"{_RECIPE_OPTIONS} {_READ_OPTIONS}"
_OBJECTIVES_BY_OPTION = {
    "inputs": ("text_to_text",),
    "targets": ("text_to_text",),
    "chat_template": ("chat", "preference", "prompts"),
    "loss_on": ("chat",),
    "end_token": ("lm",),
}
_OBJECTIVE_OPTIONS = " ".join(_OBJECTIVES_BY_OPTION)
# The cache is the same either way. A Task that reads it through SeqIO has its own say about id 0.
_DEFAULTS: dict[str, Any] = {"allow_id_zero": True}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the Task made from --vocab and --data")
    group.add_argument("--vocab", help=flags.VOCAB_HELP)
    group.add_argument(
        "--objective", choices=_OBJECTIVES.split(), help="what the Task makes of each record (default: lm)"
    )
    group.add_argument("--inputs", metavar="TEMPLATE", help="for text_to_text, such as 'question: {question}'")
    group.add_argument("--targets", metavar="TEMPLATE", help="for text_to_text, such as '{answer}'")
    group.add_argument("--chat_template", metavar="TEMPLATE", help="for chat: chatml, Jinja or its file")
    group.add_argument("--loss_on", choices=("assistant", "last", "all"), help="for chat: which turns have loss")
    group.add_argument("--end_token", metavar="TOKEN", help="for lm: what ends each document (default: EOS)")
    flags.add_list(group, "keep_fields", "fields of the records to keep beside the tokens")
    group.add_argument(
        "--split_data",
        action="append",
        type=_split_and_pattern,
        metavar="SPLIT=FILES",
        help="the files of another split, as in validation=held.jsonl; repeat it for more",
    )
    group.add_argument(
        "--holdout", type=float, metavar="SHARE", help='the share of the records that becomes the split "validation"'
    )
    flags.add_switch(group, "parse_special_tokens", "a document that spells a special token gets that token")
    flags.add_switch(group, "allow_id_zero", "accept data that holds the padding at id 0")
    flags.add_data_options(parser, required=False)
    flags.add_vocabulary_options(parser)
    flags.add_task_options(parser)


def _split_and_pattern(text: str) -> tuple[str, str]:
    split, _, pattern = text.partition("=")
    if not split.isidentifier() or not pattern:
        raise argparse.ArgumentTypeError(f"{text!r} isn't SPLIT=FILES")
    return split, pattern


def registers_tasks(args: argparse.Namespace) -> bool:
    return bool(args.module_import or args.gin_file or args.gin_bindings)


def register_tasks(args: argparse.Namespace) -> str | None:
    """Returns the name of the Task or Mixture that Gin's MIXTURE_OR_TASK_NAME or TASK holds, if either does."""
    from seqio_vocabs.seqio_adapters.registering.gin_tasks import register_from_gin

    if args.module_import and "" not in sys.path:
        sys.path.append(os.getcwd())
    for module in args.module_import:
        if not module or module.startswith(".") or os.sep in module:
            raise DataError(f"--module_import {module} isn't a module's name.", "For my/tasks.py, pass my.tasks.")
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise DataError(f"Can't import {module}: {recover(error)}.", "Check its name and PYTHONPATH.") from None
    if not args.gin_file and not args.gin_bindings:
        return None
    return register_from_gin(args.gin_file, args.gin_bindings, args.gin_search_paths or ())


def data_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those of the flags on how to read and encode --data that were given."""
    return flags.given(args, f"{_OBJECTIVE_OPTIONS} {_ADD_TASK_OPTIONS} split_data")


def task_from_flags(args: argparse.Namespace, name: str) -> "seqio.Task | seqio.Mixture | None":
    """Registers the Task that --vocab and --data describe. None without them."""
    from seqio_vocabs.seqio_adapters.registering.registry import add_task, add_ul2_mixture

    if not (args.vocab or args.data):
        if ignored := [*flags.vocabulary_options(args), *flags.given(args, "objective"), *data_options(args)]:
            raise DataError(f"--{ignored[0]} goes with --vocab and --data.", "For a registered Task, set it in Gin.")
        return None
    if not (args.vocab and args.data):
        raise DataError("--vocab and --data make a Task of their own.", "Pass both, or neither for a registered Task.")
    objective = _objective(args)
    task = name, _patterns(args), flags.load_vocabulary(args.vocab, args)
    options = _DEFAULTS | flags.given(args, _ADD_TASK_OPTIONS)
    return add_task(*task, objective, **options) if objective else add_ul2_mixture(*task, **options)


def recipe_from_flags(args: argparse.Namespace, name: str) -> "Recipe":
    """The recipe of the same Task, made without TensorFlow. Of UL2's Tasks, which share a cache, it is the first's."""
    from seqio_vocabs.cache.recipes.making import make_recipe
    from seqio_vocabs.objectives.named import ul2_objectives
    from seqio_vocabs.sources.files import Files
    from seqio_vocabs.sources.part import ReadOptions

    objective = _objective(args)
    task, objective = (name, objective) if objective else next(iter(ul2_objectives(name).items()))
    patterns, reading = _patterns(args), ReadOptions(**flags.given(args, _READ_OPTIONS))
    return make_recipe(
        task,
        lambda selection: Files(patterns, selection, reading),
        flags.load_tokenizer(args.vocab, args),
        objective,
        cache_name=name,
        **_DEFAULTS | flags.given(args, _RECIPE_OPTIONS),
    )


def _patterns(args: argparse.Namespace) -> dict[str, list[str]]:
    """The splits of --data, and those of --split_data."""
    patterns, named = _splits_of_data(args), dict[str, list[str]]()
    for split, pattern in args.split_data or ():
        named.setdefault(split, []).append(pattern)
    if twice := sorted(patterns.keys() & named.keys()):
        raise DataError(
            f"--data and --split_data both give the split {twice[0]!r}.",
            "Name the split of --data with --split, or leave that --split_data out.",
        )
    return patterns | named


def _splits_of_data(args: argparse.Namespace) -> dict[str, list[str]]:
    """Without --split, each split that --data holds."""
    from seqio_vocabs.sources.files import patterns_by_split
    from seqio_vocabs.sources.part import ReadOptions

    if args.split:  # A holdout is taken out of the train split, whichever of the two is asked for.
        return {"train" if args.holdout and args.split == "validation" else args.split: args.data}
    try:
        patterns = patterns_by_split(args.data, ReadOptions(**flags.given(args, _READ_OPTIONS)))
    except DataError:  # Reading the files reports it, and an existing cache may not need them.
        return {"train": args.data}
    if args.holdout and patterns.pop("validation", None):
        warnings.warn(
            "--holdout makes the split 'validation' out of the train split, so the data's own validation files aren't "
            "read. To use those instead, leave --holdout out.",
            stacklevel=1,
        )
    return patterns


def _objective(args: argparse.Namespace) -> "Objective | None":
    """None for UL2, which is a Mixture of several."""
    from seqio_vocabs.objectives.named import UL2, objective_of

    objective, settings = args.objective or "lm", flags.given(args, _OBJECTIVE_OPTIONS)
    for option in settings:
        if objective not in _OBJECTIVES_BY_OPTION[option]:
            wanted = " or ".join(_OBJECTIVES_BY_OPTION[option])
            raise DataError(f"--{option} is for --objective {wanted}.", "Add that, or leave it out.")
    if "chat_template" in settings:
        settings["template"] = _template_text(settings.pop("chat_template"))
    return None if objective == UL2 else objective_of(objective, **settings)


def _template_text(template: str) -> str:
    if template == "chatml" or not os.path.isfile(template):
        return template
    try:
        return Path(template).read_text("utf-8-sig")
    except UnicodeError:
        raise DataError(f"{template} isn't valid UTF-8.", "Save it as UTF-8.") from None


def registering_flags(args: argparse.Namespace) -> list[str]:
    """The same flags again, for a command that an error suggests."""
    names = "module_import", "gin_file", "gin_search_paths", "gin_bindings"
    words = [word for name in names for value in getattr(args, name) or () for word in (f"--{name}", value)]
    if args.data:
        options = flags.given(args, "vocab objective") | data_options(args) | flags.vocabulary_options(args)
        words += (f"--split_data={split}={pattern}" for split, pattern in options.pop("split_data", ()))
        words += [
            *flags.as_words(options | flags.given(args, "split")),
            "--data",
            *args.data,
        ]
    return words
