"""Keeps TensorFlow's start-up lines out of a command's output."""

import os

from seqio_vocabs.core.silence import closed_stderr


def set_environment() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Tokenizing needs no accelerator, and a training run on this host may be using it.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def import_tensorflow() -> None:
    with closed_stderr():
        import tensorflow as tf

        import seqio_vocabs.api  # noqa: F401

        tf.get_logger().setLevel("ERROR")
        tf.constant(0)
