"""Opens a checkpoint of either kind, and writes the carried one in one step."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.editing.checkpoints import safetensors, t5x
from seqio_vocabs.editing.checkpoints.base import ArrayChange, ArrayShape, Checkpoint
from seqio_vocabs.editing.checkpoints.choosing import choose_axes
from seqio_vocabs.editing.embeddings import carry_embedding
from seqio_vocabs.tokenizer import saving
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


class Carried(NamedTuple):
    folder: str
    # By name, each changed array's shape before and after.
    arrays: dict[str, tuple[ArrayShape, ArrayShape]]
    unchanged: int
    notes: list[str]


def kind_of(folder: str) -> type[Checkpoint]:
    if not storage.is_folder(folder):
        raise VocabularyError(f"{folder}: no such folder.", "Name the checkpoint's folder.")
    safetensors.refuse_adapter(folder)
    if safetensors.weight_files(folder):
        return safetensors.SafetensorsFolder
    if t5x.is_checkpoint(folder):
        return t5x.T5XCheckpoint
    steps = sorted(filter(t5x.STEP_FOLDER.fullmatch, storage.list_names(folder)), key=lambda name: (len(name), name))
    raise VocabularyError(
        f"{folder} is neither a T5X checkpoint nor a folder with .safetensors files.",
        f"Name one step's folder, such as {os.path.join(folder, steps[-1])}." if steps else "Check the path.",
    )


def carry_checkpoint(
    source: str, output: str, old: Tokenizer, new: Tokenizer, named: Mapping[str, int], left: Collection[str]
) -> Carried:
    source, output = (storage.absolute(path).rstrip("/") for path in (source, output))
    kind = kind_of(source)
    # T5X reads the step from the folder's name.
    step, name = os.path.basename(source), os.path.basename(output)
    if kind is t5x.T5XCheckpoint and t5x.STEP_FOLDER.fullmatch(step) and not t5x.STEP_FOLDER.fullmatch(name):
        output = os.path.join(output, step)
    _check_output(source, output)
    with _on_disk(source) as folder:
        checkpoint = kind(folder)
        shapes = checkpoint.shapes()
        axes = choose_axes(shapes, old, named, left)
        change = ArrayChange(old, new, axes, lambda name, array: carry_embedding(array, old, new, axes[name]))
        with _publishing(output) as staging:
            notes = checkpoint.write(staging, change)
    arrays = {name: (shapes[name], change.shape(name, shapes[name])) for name in sorted(axes)}
    return Carried(output, arrays, len(shapes) - len(axes), notes)


def _check_output(source: str, output: str) -> None:
    real_source, real_output = (path if storage.is_url(path) else os.path.realpath(path) for path in (source, output))
    if f"{real_output}/".startswith(f"{real_source}/"):
        raise VocabularyError(f"Writing {output} would change the checkpoint itself.", "Name a folder outside it.")
    if storage.exists(output) and (not storage.is_folder(output) or storage.list_names(output)):
        raise VocabularyError(f"{output} exists already.", "Name a new or an empty folder.")


def _copy_folder(source: str, destination: str) -> None:
    for folder, names in storage.walk(source):
        storage.make_folder(target := destination + folder.removeprefix(source))
        for name in names:
            path = os.path.join(target, name)
            with (
                storage.open_file(os.path.join(folder, name)) as read,
                storage.writing_whole(path, f"{path}.partial") as written,
            ):
                shutil.copyfileobj(read, written, 16 << 20)


@contextlib.contextmanager
def _on_disk(folder: str) -> Iterator[str]:
    if (local := storage.local_path(folder)) is not None:
        yield local
        return
    with tempfile.TemporaryDirectory() as copy:
        _copy_folder(folder, copy)
        yield copy


@contextlib.contextmanager
def _publishing(output: str) -> Iterator[str]:
    """Gives an empty folder on this machine, which becomes `output` if all goes well."""
    with saving.publishing(output) as staging:
        if (local := storage.local_path(staging)) is not None:
            os.mkdir(local)
            yield local
        else:
            with tempfile.TemporaryDirectory() as local:
                yield local
                _copy_folder(local, staging)
