"""Checks a cache by behaviour: runs the user's code again on records from all over the source, and compares the tokens.

This finds what no description of the code shows, such as an edit of a file that a step reads.
"""

import hashlib
import itertools
import warnings

from seqio_vocabs.cache.job.cacheable import Cacheable
from seqio_vocabs.cache.job.shuffling import in_source_order
from seqio_vocabs.cache.store.manifest import Manifest
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.migrations.caches import can_be_rerun
from seqio_vocabs.sources.source import Tally

# Of each split, about so many batches are made again, from the starts of shards that are spread evenly.
_BATCHES = 64
# The starts of fewer shards than this show too little of the source, so a thorough check takes them whole.
_FEW_SHARDS = 8


def spread(shards: int, count: int = _BATCHES) -> list[int]:
    """The numbers of at most `count` shards, from all over a split."""
    return sorted({index * shards // count for index in range(count)})


def rerun_problems(folder: str, manifest: Manifest, task: Cacheable, thorough: bool) -> list[str]:
    """For a cache whose files and source are as its manifest says."""
    if not can_be_rerun(manifest) or not (task.runs_users_code() or task.doubts(manifest)):
        return []
    if not is_unrepeatable(task):
        problems, results = _compare(folder, manifest, task, thorough)
        if not problems or results == _compare(folder, manifest, task, thorough)[1]:
            return problems[:1]
    warnings.warn(
        f"The code of Task {task.name} is random or keeps state, so the cache in {folder} can't be checked by running "
        "it again on some of the records.",
        stacklevel=2,
    )
    return []


def is_unrepeatable(task: Cacheable) -> bool:
    try:
        sample = task.source.check_steps(is_for_cache=True)
    except DataError:
        return True
    return bool(sample and sample.needs_one_process)


def _compare(folder: str, manifest: Manifest, task: Cacheable, thorough: bool) -> tuple[list[str], bytes]:
    """The differences from the cache, and a digest of all that the code gave."""
    problems, digest = [], hashlib.sha256()
    for split in task.source.splits:
        shards, parts = manifest.splits[split].shards, task.source.list_parts(split)
        batches = None if thorough and len(shards) < _FEW_SHARDS else -(-_BATCHES // len(shards))
        for number in spread(len(shards)):
            work, first = task.read_chunks(split, parts, number, len(shards), tally := Tally()), None
            tokenized = (batch for chunk in itertools.islice(work, batches) for batch in task.tokenize(chunk, tally))
            made = (record for batch in tokenized for record in batch.records)
            cached, count = in_source_order(folder, shards[number]), 0
            for count, record in enumerate(made, 1):
                digest.update(record)
                first = first or (count if record != next(cached, None) else None)
            if first or (count < shards[number].examples and next(work, None) is None):
                document = sum(shard.examples for shard in shards[:number]) + (first or count + 1) - 1
                problems.append(f"the Task's code now gives other tokens for document {document:,} of {split!r}")
    return problems, digest.digest()
