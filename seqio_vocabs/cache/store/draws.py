"""Names the caches that hold what all the steps of a hand-written Task give, at fixed lengths and for one seed.

Each is an ordinary cache, and is called a draw. They lie beside the Task's own, as in `c4.draws/targets=512/0`.
"""

import os
from collections.abc import Mapping

from seqio_vocabs.core import storage

_SUFFIX = ".draws"


def label(lengths: Mapping[str, int]) -> str:
    """The lengths as `--lengths` takes them."""
    return ",".join(f"{name}={length}" for name, length in sorted(lengths.items()))


def cache_name(task_name: str, lengths: Mapping[str, int], draw: int) -> str:
    return f"{task_name}{_SUFFIX}:{label(lengths)}:{draw}"


def task_name(cache_name: str) -> str:
    return cache_name.partition(f"{_SUFFIX}:")[0]


def flags_for(cache_name: str) -> list[str]:
    """Those that make the job write this cache and the draws before it. A cache that is no draw needs none."""
    lengths, _, draw = cache_name.partition(f"{_SUFFIX}:")[2].partition(":")
    return ["--lengths", lengths, "--draws", str(int(draw) + 1)] if lengths else []


def folder_for(task_folder: str, lengths: Mapping[str, int], draw: int) -> str:
    return os.path.join(task_folder + _SUFFIX, label(lengths), str(draw))


def first_folders(task_folder: str) -> list[str]:
    """The folder of the first draw at each set of lengths, whether or not that is complete."""
    names = storage.list_names(task_folder + _SUFFIX) if storage.is_folder(task_folder + _SUFFIX) else []
    return [os.path.join(task_folder + _SUFFIX, name, "0") for name in sorted(names)]


def task_folder(draw_folder: str) -> str:
    return os.path.dirname(os.path.dirname(draw_folder)).removesuffix(_SUFFIX)
