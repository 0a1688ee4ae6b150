"""The Beam pipeline: one element for each shard. The data goes from file to file, and never through the runner."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from seqio_vocabs.cache.job import local, shipping
from seqio_vocabs.cache.job.plan import Plan
from seqio_vocabs.cache.job.worker import Worker
from seqio_vocabs.cache.store.staging import Staging
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError, Error, recover

# A staging folder, a split and a shard's number. Not every runner takes a named tuple.
Element = tuple[str, str, int]

# Beam knows this runner by no short name.
_DASK = "apache_beam.runners.dask.dask_runner.DaskRunner"


class Job:
    def __init__(self, pipeline_options: Sequence[str]) -> None:
        """Refuses wrong options now, before anything is written."""
        try:
            self._options = PipelineOptions(list(pipeline_options))
            standard = self._options.view_as(StandardOptions)
            # Beam's default runner would download Prism.
            standard.runner = standard.runner or "FnApiRunner"
            runner = beam.runners.create_runner(_DASK if standard.runner == "DaskRunner" else standard.runner)
            direct = self._options.view_as(DirectOptions)
            self._is_dask = type(runner).__name__ == "DaskRunner"
            given = {word.partition("=")[0] for word in pipeline_options}
            if type(runner) is FnApiRunner and "--direct_num_workers" not in given:
                direct.direct_num_workers = storage.count_cores()
            if self._is_dask and not given & {"--dask_npartitions", "--dask_partition_size"}:
                # Dask's default gives one worker 128 shards at a time.
                self._options = PipelineOptions([*pipeline_options, "--dask_partition_size=1"])
            self._pipeline = beam.Pipeline(runner, self._options)
        except (ValueError, ImportError, AttributeError, SystemExit) as error:
            reason = "one has a wrong value" if isinstance(error, SystemExit) else str(recover(error)).rstrip(".")
            raise CacheError(f"Beam refuses --pipeline_options: {reason}.", "Correct them.") from None

    def run(self, plans: Mapping[Staging, Plan]) -> None:
        for plan in plans.values():
            if plan.needs_one_process:
                raise CacheError(f"{plan} must be cached by one process.", "Leave out --pipeline_options.")
        checksums = {staging.folder: shipping.send(Worker(plan, staging)) for staging, plan in plans.items()}
        try:
            self._run([(*work,) for work in local.list_work(plans)], beam.Map(_write_elsewhere, checksums))
        except Exception as error:  # Each runner has its own.
            for staging in plans:
                if failure := staging.read_failure():
                    raise failure from None
            last_line = str(recover(error)).strip().rpartition("\n")[2]
            raise CacheError(
                f"The Beam job failed ({type(error).__name__}: {last_line}).",
                "For its log, pass --alsologtostderr. Run this again: finished shards are kept.",
            ) from None

    def _run(self, works: list[Element], write: beam.PTransform) -> None:
        _ = self._pipeline | "Shards" >> beam.Create(works) | "Tokenize" >> write
        result: Any = self._pipeline.run()
        try:
            result.wait_until_finish()
        except KeyboardInterrupt:
            # A cluster would go on, and cost money, for a cache that nobody puts in place.
            with contextlib.suppress(NotImplementedError):
                result.cancel()
            raise
        finally:
            if self._is_dask:
                result.client.close()


def _write_elsewhere(work: Element, checksums: Mapping[str, str]) -> None:
    folder, split, index = work
    try:
        worker = shipping.receive(checksums, folder)
        # A source with fewer shards than there are cores, such as one compressed file, still gets all of them.
        cores = math.ceil(storage.count_cores() / worker.plan.splits[split].shards)
        worker.write_shard(split, index, lambda documents: None, cores)
    except Error as error:
        # Each runner hands a worker's error back in its own way, if at all.
        with contextlib.suppress(OSError):
            Staging(folder).write_failure(error)
        raise
