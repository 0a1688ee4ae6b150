"""Runs the user's steps on a source's first records, and finds out whether they keep state or are random.

The first records decide the types of a Task's fields, so the steps must run on them before any real read. A step that
drops repeats would then drop those records when it meets them again. So the results of such a step are remembered, and
the cache job takes them in place of running it a second time.
"""

import collections
import copy
import itertools
import random
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.core.identity import comparing, describing
from seqio_vocabs.sources.records import MISSING, look_up
from seqio_vocabs.sources.selection import Record, Selection

# What the steps make of one record.
Result = list[Record] | BadRecordError

# A check runs the steps on so many records.
CHECKED_RECORDS = 64
# Gin makes a Task anew at each reference to it, with the same steps. So samples are found by their steps and data.
_samples: list["Sample"] = []
_lock = threading.RLock()
# The values that a job or a refused stream has left in the steps' state, each with the last part of its name.
_left_behind: set[tuple[str, str]] = set()
# A stream runs its steps a second time on one record in so many.
_RECORDS_BETWEEN_RERUNS = 61
# A look that may be left out, and that isn't cheap, is taken only after so many times as long as the last one took.
_PATIENCE, _CHEAP_SECONDS = 20, 0.1
IF_HARMLESS = "If that state changes no result, as a counter or a memo doesn't, give the step a `fingerprint`."


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The values of some code that have changed. One that was None is no state: it is a model that loads on demand."""
    return [name for name, value in after.items() if before.get(name) not in (None, value)]


def _trace(name: str, code: Mapping[str, Any]) -> tuple[str, str]:
    return name.rpartition(".")[2], repr(code.get(name))


class Watch:
    """Notices state in the user's code, by describing the code again and again. Make it before that code runs."""

    def __init__(self, describe: Callable[[], Mapping[str, Any]]) -> None:
        self._describe, self._code, self._lock = describe, describe(), threading.Lock()
        self._changed: list[str] = []
        self._next_look = 0.0

    def changed(self) -> list[str]:
        """The names of the values that have changed so far. `refuse_if_used` knows them from then on."""
        with self._lock:
            if not self._changed:
                start, before = time.monotonic(), self._code
                try:
                    self._code = self._describe()
                except RuntimeError:  # Another thread added to a collection while it was described.
                    self._changed = ["a collection"]
                    return self._changed
                self._changed = changes(before, self._code)
                _left_behind.update(_trace(name, self._code) for name in self._changed)
                seconds = time.monotonic() - start
                self._next_look = start + _PATIENCE * seconds if seconds > _CHEAP_SECONDS else 0
            return self._changed

    def is_due(self) -> bool:
        """False while another look would take too much of the time, as it does for a large table."""
        return time.monotonic() >= self._next_look


def refuse_if_used(code: Mapping[str, Any]) -> None:
    """A step that has seen the data once would take every record for a repeat."""
    if used := [name for name in code if _trace(name, code) in _left_behind]:
        raise DataError(
            f"a step keeps state ({used[0]}), and still holds what an earlier read in this process left there.",
            f"Start a new process, or define the step and its state anew. {IF_HARMLESS}",
        )


def stream_error(name: str) -> DataError:
    return DataError(
        f"A step of preprocess keeps state ({name}) on which its results depend, and a stream reads its records in "
        "any order, and again in each epoch.",
        "In a new process, cache the Task with `seqio-vocabs cache` or `build_cache`, and 1 worker. Read that cache.",
    )


def describe_steps(selection: Selection) -> tuple[Mapping[str, Any], tuple[Any, ...]]:
    """The steps' code as it is now, and the objects in it that can't be looked into."""
    description = describing.describe({"preprocess": selection.preprocess})
    return comparing.as_json(description.settings), description.opaque


def random_state(objects: Iterable[Any] = ()) -> list[Any]:
    """That of Python's and NumPy's shared generators, and of any generators among `objects`."""
    states: list[Any] = []
    for one in random, np.random, *objects:
        if isinstance(one, np.random.Generator):
            states.append(repr(one.bit_generator.state))
        elif one is np.random or isinstance(one, np.random.RandomState):
            states.append([part.tobytes() if isinstance(part, np.ndarray) else part for part in one.get_state()])
        elif one is random or type(one) is random.Random:
            states.append(one.getstate())
    return states


class _Digests(NamedTuple):
    """One of the first records, as digests of it and of its first result."""

    record: str
    result: str


class Sample:
    """What some steps have done with the first records of some data. Get it with `sample_of`.

    Attributes:
        state: The names of the values in the steps' code that running has changed.
        is_random: Whether they have drawn from a random generator that outlives a record.
        differs: Whether a record has given another result when it was run again.
    """

    def __init__(self, selection: Selection, first_record: str) -> None:
        self.key, self._selection = self.key_of(selection, first_record), selection
        self.state: list[str] = []
        self.is_random = self.differs = False
        self._runs: list[_Digests] = []
        # Only of steps that running has changed: the results, and their code after the last of those.
        self._results: list[Result] = []
        self._code: Mapping[str, Any] = {}

    @staticmethod
    def key_of(selection: Selection, first_record: str) -> tuple[Any, ...]:
        return selection.preprocess, sorted(selection.fields), selection.keep_fields, first_record

    @property
    def needs_one_process(self) -> bool:
        return bool(self.state) or self.is_random

    def take(self, records: Iterable[Any], enough: int | None = None) -> list[Record]:
        """What the steps make of the records, up to where they have made `enough`."""
        with _lock:
            made: list[Record] = []
            results: list[Result] = []
            code, generators = describe_steps(self._selection)
            for number, record in enumerate(records):
                if number < len(self._results) and self._runs[number].record == _digest(record):
                    results.append(self._results[number])
                else:
                    before = random_state(generators)
                    results.append(self._run(number, record))
                    self.is_random |= random_state(generators) != before
                made += [] if isinstance(result := results[-1], BadRecordError) else result
                if enough is not None and len(made) >= enough:
                    break
            self._note(code, generators, results)
            return made[:enough]

    def _run(self, number: int, record: Any) -> Result:
        given = _digest(record)  # A step may edit its record.
        result = _result_of(record, self._selection)
        run = _Digests(given, _digest_of(result, self._selection))
        if number < len(self._runs) and self._runs[number].record == given:
            self.differs |= self._runs[number] != run
        else:
            del self._runs[number:], self._results[number:]
            self._runs.append(run)
        return result

    def _note(self, code_before: Mapping[str, Any], opaque: Iterable[Any], results: list[Result]) -> None:
        if len(results) <= len(self._results):
            return
        code = describe_steps(self._selection)[0]
        self.state += (changed := changes(code_before, code))
        self.state += ["a generator" for one in opaque if isinstance(one, types.GeneratorType)]
        for name in changed:  # Used state stays used. Fresh state may come to the value that a used step had.
            if _trace(name, code_before) in _left_behind:
                _left_behind.add(_trace(name, code))
            else:
                _left_behind.discard(_trace(name, code))
        if code != code_before or self.needs_one_process:
            self._results, self._code = results, code
        else:
            del self._runs[max(CHECKED_RECORDS, len(self._results)) :]

    def run_again(self, records: Iterable[Any]) -> None:
        """Sets `differs` if a record now gives another result. That disturbs any state of the steps."""
        self.differs |= "a generator" in self.state  # It gives something else at some point, or it would be no use.
        with _lock:
            for number, record in enumerate(itertools.islice(records, min(len(self._runs), CHECKED_RECORDS))):
                self._run(number, record)

    def hand_over(self) -> collections.deque[Result]:
        """The results for a job that goes on from them. The steps must not have run on anything else since."""
        if self.state and changes(self._code, describe_steps(self._selection)[0]):
            raise DataError(
                f"its step keeps state ({self.state[0]}), and has already been run in this process.",
                "Cache the Task before you read or count it, and give each Task a step of its own. " + IF_HARMLESS,
            )
        with _lock:
            _samples.remove(self)
        return collections.deque(self._results)


class StreamSteps:
    """Runs a stream's steps, and refuses state that first shows after the sampled records."""

    def __init__(self, selection: Selection) -> None:
        self._selection, self._watch = selection, Watch(lambda: describe_steps(selection)[0])
        self._count, self._is_random = 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamSteps, (self._selection,)

    def run_steps(self, record: Any) -> list[Record]:
        self._count += 1
        if self._count % _RECORDS_BETWEEN_RERUNS or self._is_random:
            return self._selection.run_steps(record)
        spare = copy.deepcopy(record)  # A step may edit its record.
        result = self._selection.run_steps(record)
        if _digest_of(_result_of(spare, self._selection), self._selection) != _digest_of(result, self._selection):
            if changed := self._watch.changed():
                raise stream_error(changed[0])
            self._is_random = True
        return result


def _result_of(record: Any, selection: Selection) -> Result:
    try:
        return selection.run_steps(record)
    except BadRecordError as error:
        return error


def _digest_of(result: Result, selection: Selection) -> str:
    """Of the fields that the Task reads. Another may well hold the time of day."""
    if isinstance(result, BadRecordError):
        return "a bad record"
    names = *selection.fields, *selection.keep_fields, *selection.later_fields
    values = (look_up(record, name) for record in result for name in names)
    return _digest([None if value is MISSING else value for value in values])


def _digest(value: Any) -> str:
    return comparing.digest(repr(value).encode(errors="replace"))


def sample_of(selection: Selection, records: Iterator[Any]) -> tuple[Sample, Iterator[Any]]:
    """The sample of the data that begins with these records, and the same records again."""
    first = list(itertools.islice(records, 1))
    key = Sample.key_of(selection, digest := _digest(first))
    with _lock:
        if (sample := next((one for one in _samples if one.key == key), None)) is None:
            _samples.append(sample := Sample(selection, digest))
    return sample, itertools.chain(first, records)
