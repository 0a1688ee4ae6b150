"""Writes files so that a reader sees all of one or none of it."""

import contextlib
import os
import uuid
from collections.abc import Iterator

import tensorflow as tf


def remove(path: str) -> None:
    with contextlib.suppress(tf.errors.NotFoundError):
        (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)


@contextlib.contextmanager
def staged(path: str) -> Iterator[str]:
    """Gives a hidden name beside `path`, and removes what is left under it at the end."""
    folder, name = os.path.split(path.rstrip("/"))
    tf.io.gfile.makedirs(folder)
    temporary = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.partial")
    try:
        yield temporary
    finally:
        remove(temporary)


def move_folder(source: str, destination: str) -> None:
    """Moves the contents of `source`: in one step if `destination` is missing or empty, else file by file."""
    if "://" not in destination and not (os.path.exists(destination) and os.listdir(destination)):
        os.replace(source, destination)
        return
    for folder, _, names in tf.io.gfile.walk(source):
        target = destination + folder.removeprefix(source)
        tf.io.gfile.makedirs(target)
        for name in names:
            tf.io.gfile.rename(os.path.join(folder, name), os.path.join(target, name), overwrite=True)


def read_bytes(path: str) -> bytes:
    with tf.io.gfile.GFile(path, "rb") as file:
        return file.read()


def write_bytes(path: str, data: bytes) -> None:
    with staged(path) as temporary:
        with tf.io.gfile.GFile(temporary, "wb") as file:
            file.write(data)
        tf.io.gfile.rename(temporary, path, overwrite=True)


def absolute(path: str | os.PathLike[str]) -> str:
    path = os.fspath(path)
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))
