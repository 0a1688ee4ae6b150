"""What the graph engine needs to know of a tokenizer, worked out without TensorFlow ops.

Every fact about Unicode is asked of the source library, since no two libraries share all their tables.
"""
