"""What the formats of checkpoints share."""

import abc
import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from seqio_vocabs.core import storage
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

ArrayShape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class ArrayChange:
    old: Tokenizer
    new: Tokenizer
    # By name, the axis that runs over the ids.
    axes: Mapping[str, int]
    carry: Callable[[str, np.ndarray], np.ndarray]

    def shape(self, name: str, old: ArrayShape) -> ArrayShape:
        return (*old[: self.axes[name]], self.new.embedding_size, *old[self.axes[name] + 1 :])


class Checkpoint(abc.ABC):
    """A checkpoint on this machine's disks."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @abc.abstractmethod
    def shapes(self) -> dict[str, ArrayShape]: ...

    @abc.abstractmethod
    def write(self, output: str, change: ArrayChange) -> list[str]:
        """Fills the empty folder `output`. Returns what was changed beside the arrays, or left out, a sentence each."""

    def copy(self, name: str, output: str) -> None:
        """Follows links, of which the hub's cache is made, and doesn't pass on that a file is read-only."""
        source, target = os.path.join(self.folder, name), os.path.join(output, name)
        if not os.path.isdir(source):
            shutil.copyfile(source, target)
            return
        os.mkdir(target)
        for inner in os.listdir(source):
            self.copy(os.path.join(name, inner), output)


def write_json(folder: str, name: str, document: dict[str, Any]) -> None:
    storage.write_bytes(os.path.join(folder, name), json.dumps(document, indent=2, ensure_ascii=False).encode() + b"\n")
