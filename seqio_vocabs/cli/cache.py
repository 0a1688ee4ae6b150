"""Tokenizes Tasks once, into SeqIO's cache format, or verifies their caches."""

import argparse
import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from seqio_vocabs.cli import flags, registration, terminal
from seqio_vocabs.core.errors import CacheError, Error
from seqio_vocabs.sources import remarks

if TYPE_CHECKING:
    from seqio_vocabs.cache.job.cacheable import Cacheable
    from seqio_vocabs.cache.job.request import Request
    from seqio_vocabs.cache.store.manifest import Manifest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output_cache_dir", required=True, metavar="DIR", help="where each Task's cache gets a folder"
    )
    flags.add_list(parser, "tasks", "regular expressions for the Tasks and Mixtures to cache (default: all)")
    flags.add_list(parser, "excluded_tasks", "regular expressions for those to leave out")
    flags.add_list(
        parser, "columns", "fields to store beside the shards, for Views; an existing cache keeps its tokens"
    )
    parser.add_argument(
        "--lengths",
        type=flags.lengths,
        metavar="inputs=N,targets=N",
        help="also cache what all the steps of a hand-written Task give at these lengths, for a deterministic dataset",
    )
    parser.add_argument(
        "--draws", type=flags.positive, default=1, metavar="N", help="do that for so many seeds (default: 1)"
    )
    flags.add_switch(parser, "verify", "write nothing, and check every shard and source file against the manifest")
    flags.add_switch(parser, "overwrite", "replace a cache, once the new one is complete")
    flags.add_list(parser, "tasks_additional_cache_dirs", "skip the Tasks that are cached in these folders")
    flags.add_switch(parser, "ignore_other_caches", "cache a Task even if another folder has its cache")
    parser.add_argument(
        "--min_shards", type=int, metavar="N", help="the fewest shards in a split (default: 64, fewer for small data)"
    )
    parser.add_argument(
        "--max_shards", type=int, default=0, metavar="N", help="the most shards in a split (default: no limit)"
    )
    parser.add_argument("--tfds_data_dir", metavar="DIR", help="the data folder of every TFDS source")
    parser.add_argument(
        "--workers",
        type=flags.positive,
        metavar="N",
        help="the number of worker processes (default: one for each core)",
    )
    flags.add_list(parser, "pipeline_options", "run on Beam with these options, such as --runner=DataflowRunner")
    flags.add_switch(parser, "alsologtostderr", "show Beam's log")
    parser.add_argument("--name", "--task", "--task_name", help="the name of the cache that --vocab and --data make")
    parser.add_argument(
        "--split", help="cache --data as this split alone (default: each split that it holds, or train)"
    )
    registration.add_options(parser)


def needs_tensorflow(args: argparse.Namespace) -> bool:
    """Not for the Task that --vocab and --data make, unless the user's modules or Gin have a say in it."""
    return not (args.vocab and args.data) or registration.registers_tasks(args) or args.engine == "graph"


def run(args: argparse.Namespace) -> None:
    if args.verify and args.overwrite:
        raise CacheError("--verify writes nothing, so it can't --overwrite.", "Pass one of them.")
    # The job does no linear algebra, and NumPy would start a thread for each core in each process.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with _beam_log(logging.INFO if args.alsologtostderr else logging.WARNING):
        _run_job(args)


def _registered_tasks(args: argparse.Namespace, request: "Request") -> tuple["Request", list["Cacheable"]]:
    """Registers the Tasks with SeqIO and chooses among them. That may also name more folders with caches."""
    import seqio

    from seqio_vocabs.seqio_adapters.caching.selection import select_tasks

    if request.tfds_data_dir:
        seqio.set_tfds_data_dir_override(request.tfds_data_dir)
    registration.register_tasks(args)
    registration.task_from_flags(args, _name_of(args))
    others = [*seqio.get_global_cache_dirs(), *request.tasks_additional_cache_dirs]
    request = dataclasses.replace(request, tasks_additional_cache_dirs=others)
    if args.verify and not seqio.TaskRegistry.names():
        return request, []
    return request, select_tasks(request)


def _run_job(args: argparse.Namespace) -> None:
    from seqio_vocabs.cache.job.cacheable import FromRecipe
    from seqio_vocabs.cache.job.job import build
    from seqio_vocabs.cache.job.request import Request, choose
    from seqio_vocabs.cache.job.verify import verify
    from seqio_vocabs.core import storage

    name = _name_of(args)
    request = Request(
        output_cache_dir=args.output_cache_dir,
        tasks=[re.escape(name)] if name else _given(args.tasks),
        excluded_tasks=_given(args.excluded_tasks),
        tasks_additional_cache_dirs=_given(args.tasks_additional_cache_dirs),
        columns=_given(args.columns),
        lengths=args.lengths,
        draws=args.draws,
        overwrite=bool(args.overwrite),
        ignore_other_caches=bool(args.ignore_other_caches),
        min_shards=args.min_shards,
        max_shards=args.max_shards if args.max_shards > 0 else None,
        tfds_data_dir=storage.absolute(args.tfds_data_dir) if args.tfds_data_dir else None,
        workers=args.workers,
        pipeline_options=_given(args.pipeline_options),
        flags=registration.registering_flags(args),
    )
    if needs_tensorflow(args):
        request, tasks = _registered_tasks(args, request)
    else:
        choose({name: [name]}, request.tasks, request.excluded_tasks, "Task")
        tasks = [FromRecipe(registration.recipe_from_flags(args, name), args.engine or "auto")]
    for outcome in verify(request, tasks) if args.verify else build(request, tasks):
        print(terminal.visible(f"{outcome.name}: {outcome.event} {outcome.folder}"))
        if outcome.manifest:
            _print_totals(outcome.manifest)
            _print_left_out(outcome.manifest)


def _print_left_out(manifest: "Manifest") -> None:
    for name, split in manifest.splits.items():
        dropped = {"dropped_records": count} if (count := split.totals.get("dropped_records")) else {}
        if counts := dropped | remarks.counts_in(split.totals):
            print(terminal.visible(f"  {name}: {remarks.in_words(counts)}"))


def _name_of(args: argparse.Namespace) -> str:
    """The name of the Task that --vocab and --data make. The commands that errors suggest give it as --tasks."""
    names = list(dict.fromkeys(_given([args.name, *(args.tasks or ())])))
    if not (args.vocab or args.data):
        if args.name:
            raise CacheError("--name goes with --vocab and --data.", "To choose among registered Tasks, pass --tasks.")
        return ""
    if len(names) != 1 or not re.fullmatch(r"\w[\w.:]*", names[0]):
        raise CacheError(
            "The cache that --vocab and --data make needs one name, of letters, digits, '_' and '.'. SeqIO finds a "
            "cache by its Task's name, and allows no hyphen or space in that.",
            "Pass it as in --name web_text.",
        )
    return names[0]


def _given(values: list[str] | None) -> list[str]:
    return list(filter(None, values or ()))


def _print_totals(manifest: "Manifest") -> None:
    """A cache that was made of ids, or of texts that it doesn't keep, has no bytes per token."""
    rows: list[list[object]] = [
        ["  split", "documents", "tokens", "bytes per token", "unknown tokens", "skipped records"]
    ]
    for name, split in manifest.splits.items():
        totals, tokens = split.totals, max(split.totals["tokens"], 1)
        ratios = f"{totals['text_bytes'] / tokens:.2f}", f"{totals['unknown_tokens'] / tokens:.3%}"
        rows.append([f"  {name}", totals["documents"], totals["tokens"], *ratios, totals["skipped_records"]])
    has_text = any(split.totals["text_bytes"] for split in manifest.splits.values())
    terminal.print_table(rows if has_text else (row[:3] + row[4:] for row in rows))


class _Tell(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Beam logs a worker's error before it raises it, and the command prints ours when it ends.
        if not (record.exc_info and isinstance(record.exc_info[1], Error)):
            terminal.tell(f"beam: {record.getMessage()}")


@contextlib.contextmanager
def _beam_log(level: int) -> Iterator[None]:
    """Beam's warnings, such as of an option that it ignores, without their tracebacks."""
    logger, handler = logging.getLogger("apache_beam"), _Tell()
    saved = logger.level, logger.propagate
    logger.setLevel(level)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(saved[0])
        logger.propagate = saved[1]
