"""Show the batches that a model would get, from files, a registered Task, a cache or a T5X run."""

import argparse
from typing import TYPE_CHECKING, Any

from seqio_vocabs.cli import flags, registration
from seqio_vocabs.core.errors import DataError

if TYPE_CHECKING:
    import seqio

    from seqio_vocabs.deterministic.dataset import RowSource

_TASK_NAME = "seqio_vocabs_preview"
_DEFAULT_LENGTHS = {"inputs": 128, "targets": 128}
# The flags for settings that a T5X run's record already has.
_SETTINGS = "lengths batch_size seed packing shuffle pack decoder_only order_version data task objective where"


def _step(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} isn't a step, which is a whole number from 0 on")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "caches", nargs="*", metavar="CACHE", help="a cache's folder, or several, which are mixed by their sizes"
    )
    parser.add_argument(
        "--model_dir", metavar="DIR", help="the MODEL_DIR of a T5X run, whose data and settings are then used"
    )
    parser.add_argument(
        "--task", "--mixture_or_task_name", help="a registered Task or Mixture (default: the one that Gin names)"
    )
    parser.add_argument("--where", metavar="SQL", help="only the cached documents whose columns meet this condition")
    parser.add_argument("--split", default="train", help="the split to read (default: train)")
    parser.add_argument(
        "--lengths",
        type=flags.lengths,
        metavar="inputs=N,targets=N",
        help="the sequence lengths (default: those in Gin, or 128 each)",
    )
    parser.add_argument(
        "--batch_size", type=flags.positive, metavar="N", help="the number of rows in a batch (default: 2)"
    )
    parser.add_argument(
        "--batches", type=flags.positive, default=1, metavar="N", help="the number of batches to show (default: 1)"
    )
    parser.add_argument(
        "--examples",
        type=flags.positive,
        default=5000,
        metavar="N",
        help="the number of examples to measure (default: 5000)",
    )
    parser.add_argument("--seed", type=int, help="the seed of the order and of any noise (default: 0)")
    parser.add_argument("--step", type=_step, metavar="N", help="show this step of the deterministic dataset")
    parser.add_argument(
        "--steps", type=flags.positive, metavar="N", help="report how many epochs a run of N steps takes"
    )
    parser.add_argument(
        "--order_version",
        type=int,
        choices=(1, 2),
        help="the order of a Task's deterministic dataset (default: as in Gin, or 2)",
    )
    parser.add_argument(
        "--packing",
        choices=("sequential", "best_fit", "concat"),
        help="how examples share rows (default: as in Gin, or sequential; for a cache, best_fit)",
    )
    flags.add_switch(parser, "shuffle", "shuffle, as in training")
    flags.add_switch(parser, "pack", "pack several examples into a row (the default)")
    flags.add_switch(parser, "decoder_only", "put the inputs before the targets, in one sequence")
    flags.add_list(parser, "cache_dirs", "read the Task's cache, from one of these folders")
    registration.add_options(parser)


def needs_tensorflow(args: argparse.Namespace) -> bool:
    return not (args.caches or args.model_dir) or registration.registers_tasks(args)


def run(args: argparse.Namespace) -> None:
    if args.caches and args.model_dir:
        raise DataError(
            "Both a cache's folder and --model_dir were given, but a T5X run names its own caches.",
            "Pass either a cache's folder or --model_dir.",
        )
    if args.model_dir:
        _show_dataset(*_of_run(args), args)
        return
    if args.caches:
        _show_dataset(*_of_caches(args), args)
        return
    import seqio

    from seqio_vocabs.cli.batch_report import BatchReport
    from seqio_vocabs.deterministic.views import View
    from seqio_vocabs.seqio_adapters.registering.gin_tasks import macro
    from seqio_vocabs.seqio_adapters.registering.rates import has_split
    from seqio_vocabs.seqio_adapters.registering.view_task import ViewTask

    from_gin = registration.register_tasks(args)
    if (args.vocab or args.data) and args.task:
        raise DataError(
            "Only one of --vocab and --data was given.",
            "Pass both to make a Task of them, or neither to preview a registered Task.",
        )
    # With --split_data, --split chooses which split to show, and doesn't name that of --data.
    described = argparse.Namespace(**vars(args) | {"split": None}) if args.split_data else args
    task = registration.task_from_flags(described, _TASK_NAME) or _registered(args.task or from_gin)
    if not has_split(task, args.split):
        raise DataError(
            f"{task.name} has no split {args.split!r}.", f"Pass one of {', '.join(task.splits)} as --split."
        )
    features = {"targets": None} if "chosen" in task.output_features else task.output_features
    if "targets" not in features:
        raise DataError(f'{task.name} has no feature "targets", which a model batch needs.', "Preview another --task.")
    lengths = (macro("TASK_FEATURE_LENGTHS") or {}) | (args.lengths or {})
    lengths = {name: lengths.get(name, n) for name, n in _DEFAULT_LENGTHS.items() if name in features}
    seqio.add_global_cache_dirs(args.cache_dirs or [])
    if args.where is not None:
        if args.data or not isinstance(task, seqio.Task):
            raise DataError("--where chooses among a cache's documents.", "Pass a cache's folder, or a cached Task.")
        task = ViewTask(View(task, name=task.name, where=args.where))
    has_views = any(isinstance(member, ViewTask) for member in seqio.get_subtasks(task))
    if has_views:  # Only a deterministic dataset reads those, and these are its usual settings.
        args.packing, args.batch_size = args.packing or "best_fit", args.batch_size or macro("BATCH_SIZE") or 2
    converter = _converter(task, args)
    if args.step is not None or args.steps or has_views:
        vocabulary = task.output_features.get("targets", task.output_features.get("chosen")).vocabulary
        _show_dataset(_of_task(task, lengths, converter, args), vocabulary, args)
        return
    options = {"use_cached": bool(args.cache_dirs), "shuffle": bool(args.shuffle), "seed": args.seed or 0}
    report = BatchReport(task, lengths, args.split, args.examples, converter, **options)
    report.print_batches(args.batches, args.batch_size or 2)
    report.print_statistics()


def _show_dataset(dataset: "RowSource", vocabulary: Any, args: argparse.Namespace) -> None:
    from seqio_vocabs.cli import dataset_report

    if args.step is not None or not args.steps:
        first = dataset._run.first_step if args.step is None else args.step
        for step in range(first, first + args.batches):
            dataset_report.print_step(dataset, step, vocabulary)
    if args.steps:
        dataset_report.print_progress(dataset, args.steps)
    elif args.step is None:
        dataset_report.print_counts(dataset)


def _of_caches(args: argparse.Namespace) -> tuple["RowSource", Any]:
    from seqio_vocabs.cache.recipes import finding
    from seqio_vocabs.core import storage
    from seqio_vocabs.deterministic import folders
    from seqio_vocabs.deterministic.opening import open_dataset
    from seqio_vocabs.deterministic.views import View

    if ignored := [*flags.given(args, "task data order_version cache_dirs"), *registration.data_options(args)]:
        raise DataError(f"--{ignored[0]} doesn't go with a cache's folder.", "Leave it out.")
    if args.steps and not args.batch_size:
        raise DataError(
            "A run's epochs depend on the size of the global batch.", "Pass the run's batch size as --batch_size."
        )
    tokenizer = flags.load_tokenizer(args.vocab, args) if args.vocab else None
    wanted = [args.lengths] if args.lengths else []
    first = folders.open_folder(storage.absolute(args.caches[0]), args.split, args.objective, tokenizer, wanted)[0]
    defaults = {name: n for name, n in _DEFAULT_LENGTHS.items() if name == "targets" or name in first.features}
    options: Any = flags.given(args, "seed shuffle packing objective decoder_only") | (
        {"packing": None} if args.pack is False else {}
    )
    settings: Any = {"split": args.split, "batch_size": args.batch_size or 2, "tokenizer": tokenizer}
    members = args.caches
    if args.where is not None:
        members = [View(x, name=finding.read_manifest(storage.absolute(x)).task, where=args.where) for x in members]
    return open_dataset(members, defaults | (args.lengths or {}), **options, **settings), first.tokenizer.loaded


def _of_run(args: argparse.Namespace) -> tuple["RowSource", Any]:
    from seqio_vocabs.trainers import t5x_record

    if ignored := list(flags.given(args, _SETTINGS)):
        raise DataError(
            f"--{ignored[0]} doesn't go with --model_dir, since the run's record has the settings.", "Leave it out."
        )
    recipes: dict[str, Any] = {}
    if registration.registers_tasks(args):
        import seqio

        registration.register_tasks(args)
        tasks = map(seqio.TaskRegistry.get, seqio.TaskRegistry.names())
        recipes = {task.name: task.recipe for task in tasks if hasattr(task, "recipe")}
    tokenizer = (
        flags.load_tokenizer(args.vocab, args) if args.vocab else next((x.tokenizer for x in recipes.values()), None)
    )
    if args.step is None and not args.steps:
        raise DataError("--model_dir needs a step.", "Pass --step N to see a batch, or --steps N to see the epochs.")
    step = args.steps - 1 if args.step is None else args.step
    dataset = t5x_record.reopen(args.model_dir, step, tokenizer, {name: x.objective for name, x in recipes.items()})
    return dataset, dataset._run.tasks[0].tokenizer.loaded


def _converter(task: Any, args: argparse.Namespace) -> Any:
    import gin

    from seqio_vocabs.cli.rows import PADDING
    from seqio_vocabs.seqio_adapters.converters import classes

    kind: Any = classes.DecoderFeatureConverter
    if "chosen" in task.output_features:
        kind = classes.PreferenceFeatureConverter
    elif "inputs" in task.output_features and not args.decoder_only:
        kind = classes.EncDecFeatureConverter
    packing = args.packing or gin.get_bindings(kind).get("packing")
    if (args.step is not None or args.steps) and args.pack is not False and not packing:
        raise DataError("A step's rows depend on the packing.", "Pass the run's packing, such as --packing best_fit.")
    converter = kind(pack=args.pack is not False, pad_id=PADDING, packing=packing or "sequential")
    if args.vocab:  # The same flags make a cache, which is read without a converter.
        converter._reader = "open_dataset"
    return converter


def _of_task(task: Any, lengths: dict[str, int], converter: Any, args: argparse.Namespace) -> "RowSource":
    from seqio_vocabs.seqio_adapters.registering.deterministic import DeterministicDataset
    from seqio_vocabs.seqio_adapters.registering.gin_tasks import macro

    if not (size := args.batch_size or macro("BATCH_SIZE")):
        raise DataError(
            "A step's rows depend on the size of the global batch.", "Pass the run's batch size as --batch_size."
        )
    options = flags.given(args, "seed shuffle order_version")
    return DeterministicDataset(task, lengths, converter, split=args.split, batch_size=size, **options)


def _registered(name: str | None) -> "seqio.Task | seqio.Mixture":
    import seqio

    names = sorted([*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()])
    if not names:
        raise DataError(
            "No Task is registered.", "Pass --vocab and --data, a cache's folder, a --gin_file or a --module_import."
        )
    if name not in names and (name or len(names) > 1):
        problem = f"No Task is named {name!r}" if name else "Several Tasks are registered"
        raise DataError(f"{problem}.", f"Pass one of {', '.join(names[:20])} as --task.")
    return seqio.get_mixture_or_task(name or names[0])
