"""Rows by their number, as a pure function of the caches, the settings, the stages and the seed. No TensorFlow.

From the top down:

    opening, views, dataset      what users call
    members, folders, choosing   finding a run's Tasks, and a View's documents
    batches                      iterating, and the loaders of Grain and PyTorch
    resuming, state              what is stored of a run, and comparing it
    steps                        which rows a step's batch holds
    timeline, schedule           which Task each row comes from, across the stages
    run, stage                   a run's settings
    task_rows, epochs, layout    one Task's rows, and which examples they hold
    task, examples, shaped       one Task's examples
    spans, draws, data, view_data    parts of documents; the caches

The terms of this package:

    phase     the steps from one Stage up to the next
    layout    which examples share a row. It has a slot of the right size for each example
    draw      one outcome of a Task's randomness. Where that decides the examples' sizes, each draw has a layout
    unit      what an epoch gives once: a document, or an example of a user's own `shape`
"""
