"""Engines run a Spec: `python` through its source library, `graph` as TensorFlow ops."""
