"""`build_cache`, the cache job as a Python call."""

import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import gin
import seqio

from seqio_vocabs.cache.job import job
from seqio_vocabs.cache.job.request import Request
from seqio_vocabs.cache.store.draws import task_folder, task_name
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.deterministic.stage import checked_lengths
from seqio_vocabs.seqio_adapters.caching.selection import one_for_each_cache

Provider: TypeAlias = seqio.Task | seqio.Mixture | str


@gin.configurable(module="seqio_vocabs")
def build_cache(
    tasks: Provider | Sequence[Provider],
    output_cache_dir: str | os.PathLike[str],
    *,
    columns: Sequence[str] = (),
    lengths: Mapping[str, int] | None = None,
    draws: int = 1,
    overwrite: bool = False,
    workers: int | None = None,
    pipeline_options: Sequence[str] = (),
    min_shards: int | None = None,
    max_shards: int | None = None,
) -> dict[str, str]:
    """Tokenizes Tasks once, as the command `seqio-vocabs cache` does.

    A cache that already fits its Task is kept, so it is safe to call this at the start of every run. A job that was
    interrupted goes on from its finished shards. The calling script needs no `if __name__ == "__main__"`.

    Args:
        tasks: A Task, a Mixture or the name of one, or a list of those. A Mixture stands for its Tasks. A hand-written
            Task needs a `seqio.CacheDatasetPlaceholder`, or `lengths`.
        output_cache_dir: Where each cache gets a folder. It can be in a bucket.
        columns: Fields of the records to store beside the shards, for a `View` to choose by. An existing cache gets
            those that it lacks, and keeps its shards. For a hand-written Task, name features that it caches.
        lengths: For a deterministic dataset of a hand-written Task whose later steps do more than trim and append EOS,
            also cache what all its steps give at these lengths. Other Tasks can be read at any lengths.
        draws: For how many seeds to do that. The epochs take them in turn, so a random step needs one for each epoch.
        overwrite: Replace an existing cache. Without this, one that doesn't fit its Task is an error.
        workers: The number of worker processes. By default there is one for each core. With 1, the job runs in this
            process.
        pipeline_options: Run on Apache Beam with these options, such as `["--runner=DataflowRunner"]`.
        min_shards: The fewest shards in a split. By default that is 64, or fewer for small data.
        max_shards: The most shards in a split.

    Returns:
        Each cache's folder, by the cache's name. Pass a folder to `open_dataset`. For a registered Task to find its
        cache, pass `output_cache_dir` to `seqio.add_global_cache_dirs`.

    Raises:
        CacheError: A Task can't be cached, an existing cache doesn't fit it, or another job is writing the cache.
        DataError: A record is bad, or a split is empty.

    Examples:
        >>> task = sv.add_task("mine", {"train": sv.tasks.DEMO_TEXT}, sv.tasks.DEMO_VOCABULARY, "lm")
        >>> folders = sv.build_cache(task, "my_caches", workers=1)
        >>> sv.open_dataset(folders["mine"], {"targets": 64}, batch_size=8).batch(0)["decoder_target_tokens"].shape
        (8, 64)
    """
    request = Request(
        output_cache_dir=os.fspath(output_cache_dir),
        columns=[columns] if isinstance(columns, str) else list(columns),
        lengths=None if lengths is None else checked_lengths("lengths", lengths),
        draws=draws,
        overwrite=overwrite,
        workers=workers,
        pipeline_options=[pipeline_options] if isinstance(pipeline_options, str) else pipeline_options,
        min_shards=min_shards,
        max_shards=max_shards,
    )
    providers = [tasks] if isinstance(tasks, Provider) else tasks
    if not providers:
        raise CacheError("build_cache was given no Task.", "Pass a Task, a Mixture or the name of one.")
    chosen = [task for provider in providers for task in seqio.get_subtasks(_registered(provider))]
    try:
        folders = {outcome.name: outcome.folder for outcome in job.build(request, one_for_each_cache(chosen, request))}
    except SystemExit as exit:
        raise CacheError(
            f"Your code called sys.exit({exit.code!r}) before the cache was complete.",
            "Take that call out of the steps and the objective.",
        ) from None
    # `open_dataset` finds a Task's draws beside its folder.
    return {task_name(name): folders.get(task_name(name)) or task_folder(x) for name, x in folders.items()}


def _registered(provider: Provider) -> seqio.Task | seqio.Mixture:
    if isinstance(provider, seqio.Task | seqio.Mixture):
        return provider
    names = sorted([*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()])
    if provider not in names:
        known = f"Pass one of {', '.join(names[:20])}." if names else "Register one first, for example with add_task."
        raise CacheError(f"No Task or Mixture is named {provider!r}.", known)
    return seqio.get_mixture_or_task(provider)
