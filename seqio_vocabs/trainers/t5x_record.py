"""The record beside a T5X run's checkpoints of where its data began and what it was. It needs no TensorFlow.

`seqio_vocabs_data.json` has the latest start of the data. Removing it restarts the data, so the earlier starts, which a
run that is rolled back needs, lie in a second file.
"""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.cache.recipes.rates import Budget, Rates
from seqio_vocabs.cache.recipes.shaping import Shaping
from seqio_vocabs.core import stored
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.deterministic import folders, state
from seqio_vocabs.deterministic.choosing import Choice
from seqio_vocabs.deterministic.data import CachedData
from seqio_vocabs.deterministic.dataset import RowSource
from seqio_vocabs.deterministic.run import Change, Phase, Run
from seqio_vocabs.deterministic.task import OpenTask
from seqio_vocabs.deterministic.view_data import ViewData
from seqio_vocabs.migrations import states
from seqio_vocabs.objectives.base import Objective
from seqio_vocabs.objectives.packing.format import RowSettings

FILE_NAME, HISTORY_NAME = "seqio_vocabs_data.json", "seqio_vocabs_data_history.json"
# Version 1 has `first_step`, and digests as `facts`. Version 2 has the settings of a state of version 2.
FORMAT_VERSION = 3


class Start(NamedTuple):
    """One start of the data. It holds for the checkpoints from `step` on, up to the next start.

    Attributes:
        first_step: T5X's step at which the data had its first batch. After a fork, that lies before `step`.
        settings: What a later launch is compared by.
        arguments: What opens the same dataset again, for `preview`. Version 1 has none.
    """

    step: int
    first_step: int
    settings: Mapping[str, Any]
    arguments: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, run: Run, step: int) -> "Start":
        return cls(step, run.first_step, comparing.as_json(state.describe(run, None)), _arguments_of(run))


class History(NamedTuple):
    starts: list[Start]
    # False where the latest start's own file is gone.
    is_whole: bool

    def up_to(self, step: int) -> list[Start]:
        """The starts that may hold for the checkpoint at `step`: the last one before it, and any at it."""
        return [*[x for x in self.starts if x.step < step][-1:], *[x for x in self.starts if x.step == step]]


def read(model_dir: str) -> History:
    latest, history = (_read_file(os.path.join(model_dir, name)) for name in (FILE_NAME, HISTORY_NAME))
    if latest:
        history = [*(start for start in history if start.step < latest[0].step), *latest]
    return History(history, bool(latest))


def _read_file(path: str) -> list[Start]:
    def parse(record: dict[str, Any]) -> list[Start]:
        if record["format_version"] == 1:
            return [Start(record["first_step"], record["first_step"], record["facts"])]
        return [Start(*(start[name] for name in Start._fields)) for start in record.get("starts", [record])]

    hint = "Restore it from a copy, or remove it and follow the message that you then get."
    return stored.read(path, FORMAT_VERSION, parse, DataError, hint) or []


def write(model_dir: str, starts: list[Start]) -> None:
    records = {HISTORY_NAME: {"starts": [start._asdict() for start in starts]}, FILE_NAME: starts[-1]._asdict()}
    for name, record in records.items():
        stored.write(os.path.join(model_dir, name), {"format_version": FORMAT_VERSION, **record})


def _arguments_of(run: Run) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray) else dataclasses.asdict(value)

    tasks = [
        {
            "name": task.name,
            "folder": task.data.cache.folder,
            "split": task.data.cache.split,
            "shaping": task.shaping.as_json(),
        }
        | _view_of(task.data)
        for task in run.tasks
    ]
    names = "rows", "start", "changes", "seed", "shuffle", "order_version", "num_epochs", "steps"
    return json.loads(json.dumps({"tasks": tasks, **{name: getattr(run, name) for name in names}}, default=plain))


def _view_of(data: CachedData) -> dict[str, Any]:
    if not isinstance(data, ViewData):
        return {}
    return {"view": {"folders": [member.cache.folder for member in data.members], "choice": data.choice._asdict()}}


def reopen(model_dir: str, step: int, tokenizer: Any, objectives: Mapping[str, Objective]) -> RowSource:
    """The dataset that a run had at `step`.

    Args:
        tokenizer: For a cache that has no copy of its own, or None.
        objectives: By Task, those whose `shape` is the user's own.
    """
    starts = read(model_dir).starts
    if not starts:
        raise DataError(
            f"{model_dir} has no {FILE_NAME}.", "Pass the MODEL_DIR of a run that includes deterministic.gin."
        )
    start = next((start for start in reversed(starts) if start.step <= step), starts[0])
    if step < start.first_step:
        raise DataError(f"The run's data began at step {start.first_step:,}.", "Pass that step, or a later one.")
    if start.arguments is None:
        raise DataError(
            f"The record in {model_dir} has only digests of the settings at step {step:,}.",
            f"Pass the run's Gin files in place of --model_dir, and --step {step - start.first_step}.",
        )
    given = dict(start.arguments)
    tasks = [_task_of(task_record, tokenizer, objectives) for task_record in given.pop("tasks")]
    rows, first = given.pop("rows"), given.pop("start")
    changes = list(map(_change_of, states.recorded_changes(given.pop("changes"), start.first_step)))
    settings = RowSettings(**rows | {"passthrough": tuple(rows["passthrough"])})
    phase = Phase(**first | {"rates": _rates_of(first["rates"])})
    dataset = RowSource(Run(tasks, settings, phase, changes, first_step=start.first_step, **given))
    return dataset._going_on(start.settings, step + 1, None, f"The run in {model_dir}", "")


def _change_of(record: dict[str, Any]) -> Change:
    exclude = {name: np.array(documents, np.int64) for name, documents in record["exclude"].items()}
    return dataclasses.replace(Change(**record), rates=_rates_of(record["rates"]), exclude=exclude)


def _rates_of(record: Mapping[str, Any] | None) -> Any:
    if record is None:
        return None
    inner = {name: _rates_of(inner_record) for name, inner_record in record["inner"].items()}
    return Rates(
        record["by_name"],
        record["unit"],
        inner,
        record["budget"] and Budget(*record["budget"]),
        record.get("size_power", 0),
    )


def _task_of(record: Mapping[str, Any], given_tokenizer: Any, objectives: Mapping[str, Objective]) -> OpenTask:
    name, shaping = record["name"], Shaping.from_json(record["shaping"])
    cache, manifest = finding.open_split(record["folder"], record["split"])
    tokenizer, data = folders.tokenizer_of(cache.folder, manifest, given_tokenizer), CachedData(cache)
    if view := record.get("view"):
        members = [CachedData(finding.open_split(folder, cache.split)[0]) for folder in view["folders"]]
        data = ViewData(members, Choice(**view["choice"]))
    if shaping.kind != "own shape":
        return OpenTask(name, data, shaping, tokenizer, shaping.settings())
    if name not in objectives:
        raise DataError(
            f"Task {name} makes its examples with your own {shaping.name}.shape.",
            "Pass the --gin_file or the --module_import that registers it.",
        )
    return OpenTask.of(name, data, objectives[name], tokenizer, manifest.settings.get("parse_special_tokens", False))
