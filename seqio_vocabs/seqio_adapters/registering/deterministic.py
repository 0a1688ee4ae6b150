"""The deterministic dataset of a registered Task or Mixture."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import gin
import seqio

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.cache.recipes.rates import Rates
from seqio_vocabs.cache.recipes.shaping import Shaping
from seqio_vocabs.cache.store.cache import CachedSplit, folder_of
from seqio_vocabs.cache.store.draws import cache_name
from seqio_vocabs.cache.store.manifest import MODULE_FLAGS, Manifest, build_command
from seqio_vocabs.cache.store.tokenizer import CachedTokenizer
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.deterministic import advice, draws, folders
from seqio_vocabs.deterministic.data import CachedData
from seqio_vocabs.deterministic.dataset import RowSource
from seqio_vocabs.deterministic.members import Members
from seqio_vocabs.deterministic.opening import make_run
from seqio_vocabs.deterministic.run import ORDER_VERSIONS, Run
from seqio_vocabs.deterministic.stage import Stage, all_lengths, checked_stages
from seqio_vocabs.deterministic.task import OpenTask
from seqio_vocabs.deterministic.views import View
from seqio_vocabs.objectives.base import Lengths
from seqio_vocabs.objectives.packing.format import ROWS_VERSIONS
from seqio_vocabs.seqio_adapters.converters.classes import as_ours
from seqio_vocabs.seqio_adapters.registering import guarding, handwritten
from seqio_vocabs.seqio_adapters.registering.rates import has_split, rates_of
from seqio_vocabs.seqio_adapters.registering.task import BatchedTask
from seqio_vocabs.seqio_adapters.registering.view_task import ViewTask

Provider: TypeAlias = seqio.Task | seqio.Mixture
_BUILD_IT = "A deterministic dataset needs a cache. Build it"


@gin.configurable(module="seqio_vocabs")
class DeterministicDataset(RowSource):
    """The deterministic dataset of a cached Task or Mixture, from `add_task` or written by hand.

    It finds each cache in SeqIO's global cache folders, and checks it against the Task's vocabulary, steps and source.
    It has the methods of `RowSource`, and for the same settings gives the same rows as `open_dataset`.

    `lengths`, `split`, `seed`, `shuffle`, `num_epochs`, `batch_size`, `steps`, `stages`, `tags` and `rows_version`
    are as for `open_dataset`.

    Args:
        task_or_name: A Task, a Mixture, the name of one, or a `View`.
        converter: One of this package's feature converters, or SeqIO's of the same name. It decides the packing, the
            start of each example and the padding.
        order_version: Pass 1 only to finish a run that began in that order, and that resumes from its step number
            alone. A saved state names its version, and resumes in that.

    Raises:
        CacheError: A Task has no cache, or one that doesn't fit it. The message has the command that builds it.
        DataError: An argument is wrong.

    Examples:
        >>> import seqio
        >>> seqio.add_global_cache_dirs(["cache"])
        >>> task = sv.add_task("web", {"train": sv.tasks.DEMO_TEXT}, sv.load(sv.tasks.DEMO_TOKENIZER), "lm")
        >>> converter = sv.LMFeatureConverter(packing="best_fit")
        >>> rows = sv.DeterministicDataset(task, {"targets": 64}, converter, batch_size=8)
        >>> rows.batch(7)["decoder_target_tokens"].shape
        (8, 64)
    """

    def __init__(
        self,
        task_or_name: Provider | View | str,
        lengths: Mapping[str, int],
        converter: seqio.FeatureConverter,
        *,
        split: str = "train",
        seed: int = 0,
        shuffle: bool | str = True,
        num_epochs: int | None = None,
        batch_size: int | None = None,
        steps: int | None = None,
        stages: Sequence[Stage] = (),
        tags: bool = False,
        order_version: int = ORDER_VERSIONS[-1],
        rows_version: int = ROWS_VERSIONS[-1],
    ) -> None:
        options = {"seed": seed, "shuffle": shuffle, "num_epochs": num_epochs, "batch_size": batch_size, "steps": steps}
        more = {"stages": stages, "tags": tags, "order_version": order_version, "rows_version": rows_version}
        super().__init__(run_of(task_or_name, lengths, converter, split=split, **options, **more))
        advice.on_opening(self._timeline)


def run_of(
    task_or_name: Provider | View | str,
    lengths: Mapping[str, int],
    converter: seqio.FeatureConverter,
    *,
    split: str,
    **options: Any,
) -> Run:
    """Takes all the arguments of `DeterministicDataset`, and lays nothing out yet."""
    provider = seqio.get_mixture_or_task(task_or_name) if isinstance(task_or_name, str) else task_or_name
    options["stages"] = checked_stages(options["stages"])
    members = _Members(split, all_lengths(lengths, options["stages"]))
    name, inner = members.open(provider)
    rows = as_ours(converter)._row_settings
    if rows.start == "first_token" and any(task.shaping.lacks_bos for task in members.tasks.values()):
        # The conversations need the BOS, and so all Tasks get it.
        rows = dataclasses.replace(rows, start="bos", bos_id=0)
    return make_run(members, inner or Rates({name: 1.0}, "tokens"), lengths, rows, **options)


class _Members(Members):
    """A member may also be a Task or a Mixture, or the name of a registered one."""

    def __init__(self, split: str, lengths: Sequence[Lengths]) -> None:
        super().__init__(
            lambda folder: folders.open_folder(folder, split, None, self._tokenizer, lengths), split, lengths
        )
        self._tokenizer: Any = None
        # Those that the run has had, since a Mixture may hold some that aren't registered.
        self._providers: dict[str, Provider] = {}

    def find(self, key: Any) -> tuple[str, Rates | None] | None:
        name: Any = key.view if isinstance(key, ViewTask) else key.name if isinstance(key, Provider) else key
        if isinstance(mixture := self._providers.get(name), seqio.Mixture):
            return name, rates_of(mixture, self._split)
        return super().find(name)

    def open(self, key: Any) -> tuple[str, Rates | None]:
        if found := self.find(key):
            return found
        if isinstance(key, str) and (key in seqio.TaskRegistry.names() or key in seqio.MixtureRegistry.names()):
            key = seqio.get_mixture_or_task(key)
        if isinstance(key, View | ViewTask):
            return super().open(getattr(key, "view", key))
        if not isinstance(key, Provider):
            if not storage.exists(storage.absolute(key)):
                raise DataError(
                    f"{key!r} is neither a registered Task or Mixture nor a cache's folder.",
                    "Register it first, or check the path.",
                )
            return super().open(key)
        if not has_split(key, self._split):
            raise DataError(f"{key.name} has no split {self._split!r}.", f"Pass one of {', '.join(key.splits)}.")
        if isinstance(key, seqio.Mixture):
            key._check_compatible_features()
        views = [task for task in seqio.get_subtasks(key) if isinstance(task, ViewTask)]
        new = [
            x
            for x in seqio.get_subtasks(key)
            if self._split in x.splits and x.name not in self.tasks and x not in views
        ]
        near = next(iter(seqio.get_global_cache_dirs()), "")
        for task in storage.side_by_side(lambda task: _open_task(task, self._split, self._lengths), new, near):
            self.add(task)
        for view in views:
            if self.open(view)[1]:
                raise DataError(f"View {view.name} is of a cache for UL2.", "Make a View of each of its Tasks.")
        self._tokenizer = self._tokenizer or next(iter(self.tasks.values())).tokenizer.at_hand
        self._note(key)
        return self.open(key)

    def _note(self, provider: Provider) -> None:
        self._providers[provider.name] = provider
        for member in provider._task_map.values() if isinstance(provider, seqio.Mixture) else ():
            self._note(member)


def _open_task(task: seqio.Task, split: str, lengths: Sequence[Lengths]) -> OpenTask:
    if not isinstance(task, BatchedTask) or not task._is_as_made:
        return _open_handwritten(task, split, lengths)
    recipe, roots = task.recipe, seqio.get_global_cache_dirs()
    if not task.cache_dir:
        raise finding.no_cache(task.name, roots, _BUILD_IT)
    cache = finding.open_cache(recipe, split, roots)
    tokenizer = CachedTokenizer.of(recipe.tokenizer, cache.manifest)
    described = recipe.identity().examples.settings
    return OpenTask.of(
        task.name, CachedData(cache), recipe.objective, tokenizer, recipe.parse_special_tokens, described
    )


Members.open_task = _open_task


def _open_handwritten(task: seqio.Task, split: str, lengths: Sequence[Lengths]) -> OpenTask:
    if not hasattr(task.output_features.get("targets"), "vocabulary"):
        raise DataError(f'Task {task.name} has no feature "targets" to make rows of.', "Add it to its output_features.")
    cache, shaping = None, None
    # Whatever its cache holds, a Task with other later steps needs draws, and then that cache isn't read.
    if handwritten.shaping_of(task, task.output_features):
        if not task.cache_dir:
            raise finding.no_cache(task.name, seqio.get_global_cache_dirs(), _BUILD_IT, MODULE_FLAGS)
        cache = guarding.open_cache(task, split)
        # Only the cache job has seen the examples before they were encoded. It records no objective if it needs draws.
        needs_draws = bool(cache.manifest and cache.manifest.tokenizer and not cache.manifest.objective)
        shaping = handwritten.shaping_of(task, cache.columns(), encodes_all=not needs_draws)
    if not (cache and shaping):
        cache, shaping = _open_draw(task, split, lengths)
    summary, tokenizer = handwritten.tokenizer_of(task)
    copy = {"sha256": (getattr(cache.manifest, "tokenizer", None) or {}).get("sha256")}
    name = str(task.output_features["targets"].vocabulary)
    stand_in = CachedTokenizer(summary | copy, summary["fingerprint"], name, tokenizer or cache.folder)
    return OpenTask(task.name, CachedData(cache), shaping, stand_in, shaping.settings())


def _open_draw(task: seqio.Task, split: str, lengths: Sequence[Lengths]) -> tuple[CachedSplit, Shaping]:
    """The first draw that there is, at any of the lengths. The others are later compared with it."""
    roots = seqio.get_global_cache_dirs()
    if not (found := draws.find([storage.absolute(folder_of(root, task.name)) for root in roots], lengths)):
        known = Manifest.read(task.cache_dir) if task.cache_dir else None
        flags, root = (known and known.flags) or MODULE_FLAGS, roots[0] if roots else "DIR"
        raise draws.missing(task.name, lengths[0], build_command(cache_name(task.name, lengths[0], 0), root, flags))
    cache, manifest = finding.open_split(found[0], split)
    contents = guarding.contents_of_task(task, {name: manifest.settings[name] for name in ("lengths", "draw")})
    command = finding.command_for(f"{manifest.task.rpartition(':')[0]}:{len(found) - 1}", found[0], manifest, True)
    guarding.check_cache(task, contents, cache.folder, manifest, split, command)
    return cache, Shaping.from_json(manifest.objective or {})
