"""Show the batches that a model would get, with their lengths, padding and losses."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqio_vocabs.cli import flags
from seqio_vocabs.cli.registration import register_tasks
from seqio_vocabs.core.errors import DataError

if TYPE_CHECKING:
    import seqio

_TASK_NAME = "seqio_vocabs_preview"
_OBJECTIVES = "lm span_corruption prefix_lm ul2 text_to_text chat preference prompts tokens"
_DEFAULT_LENGTHS = {"inputs": 128, "targets": 128}
_ADD_TASK_OPTIONS = "parse_special_tokens allow_id_zero field format delimiter quoted skip_bad_records"
# Beside the vocabulary's options, the flags that only the Task made from --vocab and --data has a use for.
_TASK_OPTIONS = f"objective inputs targets chat_template {_ADD_TASK_OPTIONS}"


def _lengths(text: str) -> dict[str, int]:
    pairs = [pair.partition("=") for pair in text.split(",")]
    if not all(name.strip() in _DEFAULT_LENGTHS for name, _, _ in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} isn't like inputs=512,targets=114")
    return {name.strip(): flags.positive(length.strip()) for name, _, length in pairs}


def _step(text: str) -> int:
    return 0 if text == "0" else flags.positive(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vocab", help=f"{flags.VOCAB_HELP}; it goes with --data")
    parser.add_argument("--objective", choices=_OBJECTIVES.split())
    parser.add_argument("--task", "--mixture_or_task_name", help="a registered Task or Mixture (Gin's)")
    parser.add_argument("--split", default="train")
    parser.add_argument("--lengths", type=_lengths, metavar="inputs=N,targets=N", help="(Gin's, or 128 each)")
    parser.add_argument("--batch_size", type=flags.positive, metavar="N", help="the rows of a batch (2)")
    parser.add_argument("--batches", type=flags.positive, default=1, metavar="N", help="how many to show (1)")
    parser.add_argument("--examples", type=flags.positive, default=5000, metavar="N", help="how many to measure (5000)")
    parser.add_argument("--seed", type=int, help="(0)")
    parser.add_argument("--step", type=_step, metavar="N", help="show this step of the deterministic dataset")
    parser.add_argument("--packing", choices=("sequential", "best_fit", "concat"), help="(Gin's, or sequential)")
    flags.add_switch(parser, "shuffle", "shuffle, as in training")
    flags.add_switch(parser, "pack", "pack several examples into a row (the default)")
    flags.add_switch(parser, "decoder_only", "put the inputs before the targets, in one sequence")
    flags.add_list(parser, "cache_dirs", "read the Task's cache, which lies in one of these")
    group = parser.add_argument_group("the Task made from --vocab and --data")
    group.add_argument("--inputs", metavar="TEMPLATE", help="for text_to_text, such as 'question: {question}'")
    group.add_argument("--targets", metavar="TEMPLATE", help="for text_to_text")
    group.add_argument("--chat_template", metavar="TEMPLATE", help="for chat: chatml, Jinja or its file")
    flags.add_switch(group, "parse_special_tokens", "a document that spells a special token gets that token")
    flags.add_switch(group, "allow_id_zero", "let id 0 be a real token, which T5X can't take")
    flags.add_data_options(parser, required=False)
    flags.add_vocabulary_options(parser)
    flags.add_task_options(parser)


def run(args: argparse.Namespace) -> None:
    import seqio

    from seqio_vocabs.cli.batch_report import BatchReport
    from seqio_vocabs.registering.gin_tasks import macro

    from_gin = register_tasks(args)
    task = _from_flags(args) if args.vocab or args.data else _registered(args.task or from_gin, args)
    if args.split not in task.splits:
        raise DataError(
            f"{task.name} has no split {args.split!r}.", f"Pass one of {', '.join(task.splits)} as --split."
        )
    features = {"targets": None} if "chosen" in task.output_features else task.output_features
    if "targets" not in features:
        raise DataError(f'{task.name} has no feature "targets", which a model batch needs.', "Preview another --task.")
    lengths = (macro("TASK_FEATURE_LENGTHS") or {}) | (args.lengths or {})
    lengths = {name: lengths.get(name, n) for name, n in _DEFAULT_LENGTHS.items() if name in features}
    seqio.add_global_cache_dirs(args.cache_dirs or [])
    converter = _converter(task, args)
    if args.step is not None:
        _show_steps(task, lengths, converter, args)
        return
    options = {"use_cached": bool(args.cache_dirs), "shuffle": bool(args.shuffle), "seed": args.seed or 0}
    report = BatchReport(task, lengths, args.split, args.examples, converter, **options)
    report.print_batches(args.batches, args.batch_size or 2)
    report.print_statistics()


def _converter(task: Any, args: argparse.Namespace) -> Any:
    import gin

    from seqio_vocabs.cli.rows import PADDING
    from seqio_vocabs.converters import classes

    kind: Any = classes.DecoderFeatureConverter
    if "chosen" in task.output_features:
        kind = classes.PreferenceFeatureConverter
    elif "inputs" in task.output_features and not args.decoder_only:
        kind = classes.EncDecFeatureConverter
    packing = args.packing or gin.get_bindings(kind).get("packing")
    if args.step is not None and args.pack is not False and not packing:
        raise DataError("A step's rows depend on the packing.", "Pass the run's, such as --packing best_fit.")
    return kind(pack=args.pack is not False, pad_id=PADDING, packing=packing or "sequential")


def _show_steps(task: Any, lengths: dict[str, int], converter: Any, args: argparse.Namespace) -> None:
    import gin

    from seqio_vocabs.cli.step_report import print_step
    from seqio_vocabs.registering.deterministic import DeterministicDataset
    from seqio_vocabs.registering.gin_tasks import macro

    if not (size := args.batch_size or macro("BATCH_SIZE")):
        raise DataError("A step's rows depend on the size of the global batch.", "Pass the run's as --batch_size.")
    given = {name: value for name in ("seed", "shuffle") if (value := getattr(args, name)) is not None}
    settings = {"seed": 0, **gin.get_bindings(DeterministicDataset), **given, "split": args.split, "batch_size": size}
    dataset = DeterministicDataset(task, lengths, converter, **settings)
    for step in range(args.step, args.step + args.batches):
        print(f"Step {step:,}, with the seed {settings['seed']} and the lengths {lengths}")
        print_step(dataset, step, size, task.output_features)


def _from_flags(args: argparse.Namespace) -> "seqio.Task | seqio.Mixture":
    from seqio_vocabs.objectives.named import objective_of
    from seqio_vocabs.objectives.text_to_text import TextToText
    from seqio_vocabs.registering.registry import add_task, add_ul2_mixture

    def given(names: str) -> dict[str, Any]:
        """What isn't given is left to Gin's bindings, and then to the defaults."""
        return {name: getattr(args, name) for name in names.split() if getattr(args, name) is not None}

    if not (args.vocab and args.data) or args.task:
        raise DataError("--vocab and --data make a Task of their own.", "Pass both, or neither for a registered Task.")
    objective: Any = args.objective or "lm"
    if objective == "text_to_text":
        objective = TextToText(**given("inputs targets"))
    elif args.inputs or args.targets:
        raise DataError("--inputs and --targets are for --objective text_to_text.", "Add that, or leave them out.")
    if args.chat_template:
        if objective not in ("chat", "preference", "prompts"):
            raise DataError(
                "--chat_template is for --objective chat, preference or prompts.", "Add that, or leave it out."
            )
        objective = objective_of(objective, template=_template_text(args.chat_template))
    task = _TASK_NAME, {args.split: args.data}, flags.load_vocabulary(args.vocab, args)
    options = given(_ADD_TASK_OPTIONS)
    return add_ul2_mixture(*task, **options) if objective == "ul2" else add_task(*task, objective, **options)


def _template_text(template: str) -> str:
    if template == "chatml" or not os.path.isfile(template):
        return template
    try:
        return Path(template).read_text("utf-8-sig")
    except UnicodeError:
        raise DataError(f"{template} isn't valid UTF-8.", "Save it as UTF-8.") from None


def _registered(name: str | None, args: argparse.Namespace) -> "seqio.Task | seqio.Mixture":
    import seqio

    names = sorted([*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()])
    if not names:
        raise DataError("No Task is registered.", "Pass --vocab and --data, a --gin_file or a --module_import.")
    if name not in names and (name or len(names) > 1):
        problem = f"No Task is named {name!r}" if name else "Several Tasks are registered"
        raise DataError(f"{problem}.", f"Pass one of {', '.join(names[:20])} as --task.")
    given = [option for option in _TASK_OPTIONS.split() if getattr(args, option) is not None]
    if ignored := [*flags.vocabulary_options(args), *given]:
        raise DataError(f"--{ignored[0]} goes with --vocab and --data.", "For a registered Task, set it in Gin.")
    return seqio.get_mixture_or_task(name or names[0])
