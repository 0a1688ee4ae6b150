"""What a job has to write for one cache, decided before any worker starts."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

from seqio_vocabs.cache.job.cacheable import Cacheable
from seqio_vocabs.cache.store.manifest import FORMAT_VERSION, source_blocks
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity.comparing import as_json
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.storage import FileInfo
from seqio_vocabs.sources import state
from seqio_vocabs.sources.source import Source

# Which checksums of the source a receipt holds. Shards with other receipts are written again.
_RECEIPTS_VERSION = 3
_IF_RANDOM = "Or let the step draw from a generator of its own, as in random.Random(record['text'])."
UNREPEATABLE = "The cache can't be repeated: made again, it may hold other tokens, unless that generator is seeded."


@dataclasses.dataclass(frozen=True)
class SplitPlan:
    files: list[FileInfo]
    parts: list[Any]
    shards: int
    # Equal in two plans only if their shards get the same records. Fixing one split then keeps the others' shards.
    key: str
    first_records: str | None
    # The files whose checksums the workers take, since their store keeps none.
    hashed: list[FileInfo]

    def share_of_blocks(self, shard: int) -> list[tuple[FileInfo, storage.Span]]:
        """The blocks of the hashed files that begin in about the part of the source that the shard is made of."""
        blocks = self._blocks
        return blocks[math.ceil(len(blocks) * shard / self.shards) : math.ceil(len(blocks) * (shard + 1) / self.shards)]

    @lazy
    def _blocks(self) -> list[tuple[FileInfo, storage.Span]]:
        return [(file, span) for file in self.hashed for span in source_blocks(file.size)]


@dataclasses.dataclass(frozen=True)
class Plan:
    task: Cacheable
    splits: dict[str, SplitPlan]
    tfds_data_dir: str | None
    # Whether the user's steps keep state or are random, so that one process must run them once on each record.
    needs_one_process: bool = False

    def __str__(self) -> str:
        return f"Task {self.task.name}"

    def shard_sizes(self, split: str) -> list[int] | None:
        """The bytes of text in each shard. They are known only where other processes can help with a shard."""
        return self.task.source.shard_sizes(self.splits[split].parts, self.splits[split].shards)

    def key(self) -> str:
        """Equal for two plans only if they make the same tokens of the same records."""
        contents = self.task.contents()
        return _digest(
            FORMAT_VERSION, contents.fingerprint, *as_json([contents.settings, contents.source_code]), self.task.key()
        )


def _has_checksum(file: FileInfo) -> bool:
    return storage.system_of(file.path).has_checksum(file)


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def make_plan(task: Cacheable, min_shards: int | None, max_shards: int | None, tfds_data_dir: str | None) -> Plan:
    task.contents()  # Before the user's code runs, and changes any state of its own.
    source, splits = task.source, {}
    for split in source.splits:
        if os.sep in split:
            raise DataError(f"Task {task.name}: the split {split!r} can't be part of a file's name.", "Rename it.")
        parts = source.list_parts(split)
        if not parts:
            raise DataError(f"Task {task.name}: the source has nothing for the split {split!r}.", "Check its files.")
        shards = source.count_shards(parts, min_shards)
        shards = min(shards, max_shards or shards)
        files = source.files_of(parts)
        # Without files, nothing would show that later records have changed.
        key = _digest(_RECEIPTS_VERSION, files, shards) if files else uuid.uuid4().hex
        storage.take_checksums_if_small(files)
        in_store = storage.side_by_side(_has_checksum, files, files[0].path) if files else []
        hashed = [file for file, has_checksum in zip(files, in_store, strict=True) if not has_checksum]
        splits[str(split)] = SplitPlan(files, parts, shards, key, source.first_records_digest(split), hashed)
    if not splits:
        raise DataError(f"Task {task.name} has no split.", "Give its source one.")
    try:
        return Plan(task, splits, tfds_data_dir, _needs_one_process(task, splits))
    except DataError as error:
        raise DataError(f"Task {task.name}: {error.cause}", error.hint, error.options) from None


def _needs_one_process(task: Cacheable, splits: dict[str, SplitPlan]) -> bool:
    """If so, the source is made ready to go on from the records that the steps have already run on."""
    source = task.source
    state.refuse_if_used(task.code())
    _ = source.kept_columns  # Finding them runs the steps, which must be over before the job begins.
    sample = source.check_steps(is_for_cache=True)
    if sample is None or not sample.needs_one_process:
        return False
    why = f"keeps state ({sample.state[0]})" if sample.state else "draws from a shared random generator"
    _check_once_in_order(source, splits, why, state.IF_HARMLESS if sample.state else _IF_RANDOM)
    source.results_ahead = sample.hand_over()
    warnings.warn(
        f"The preprocess of Task {task.name} {why}. So one process runs it, once on each record, in order, and a job "
        f"that is interrupted starts again. {state.IF_HARMLESS if sample.state else UNREPEATABLE}",
        stacklevel=1,
    )
    return True


def _check_once_in_order(source: Source, splits: dict[str, SplitPlan], why: str, otherwise: str) -> None:
    for split in splits.values():
        if obstacle := source.why_not_once_in_order(split.parts, split.shards):
            raise DataError(
                f"its preprocess {why}, so it must run once on each record, in order, but {obstacle.cause}.",
                f"{obstacle.hint} {otherwise}",
            )


@contextlib.contextmanager
def watching_state(plan: Plan) -> Iterator[None]:
    """Around a job. Remembers the state that it leaves in this process, and refuses any that it couldn't follow."""
    watch = plan.task.watch()
    try:
        yield
    finally:
        changed = watch.changed()
    if changed:
        try:
            _check_once_in_order(plan.task.source, plan.splits, f"keeps state ({changed[0]})", state.IF_HARMLESS)
        except DataError as error:
            raise DataError(f"Task {plan.task.name}: {error.cause}", error.hint) from None
