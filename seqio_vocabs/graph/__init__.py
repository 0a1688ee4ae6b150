"""The graph engine: a tokenizer as stock TensorFlow and TensorFlow Text ops, one file per stage.

Only `plan/`, which decides what the engine can run, works without TensorFlow.
"""
