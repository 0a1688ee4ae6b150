"""Rows by their number, as a pure function of the caches, the settings, the stages and the seed. No TensorFlow.

From the top down:

    opening, dataset             what users call
    batches, by_step             iterating, and PyTorch's DataLoader
    state, released              what is stored of a run, and comparing it
    timeline, schedule           which Task each row comes from, across the stages
    run, stage                   a run's settings
    legs, epochs, layout         one Task's rows, and which examples they hold
    task, examples, shaped       one Task's examples
    spans, data                  parts of documents; the cache
"""
