"""Keeps TensorFlow's start-up lines out of a command's output."""

import os
import sys


def set_environment() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Tokenizing needs no accelerator, and a training run on this host may be using it.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def import_tensorflow() -> None:
    """Some of the lines are written by C++ before any setting is read, so standard error is closed off meanwhile."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        import tensorflow as tf

        import seqio_vocabs.api  # noqa: F401

        tf.get_logger().setLevel("ERROR")
        tf.constant(0)
    finally:
        os.dup2(saved, 2)
        os.close(saved)
