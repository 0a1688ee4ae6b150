"""What the graph engine needs to know of a tokenizer, worked out without TensorFlow ops.

Every Unicode property is looked up in the source library, since no two libraries share all their tables.
"""
