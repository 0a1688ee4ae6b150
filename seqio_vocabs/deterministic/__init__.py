"""Rows by their number, as a pure function of the caches, the settings, the stages and the seed. No TensorFlow.

From the top down:

    opening, dataset             what users call
    batches, by_step             iterating, and PyTorch's DataLoader
    resuming, state, released    what is stored of a run, and comparing it
    steps                        which rows a step's batch holds
    timeline, schedule           which Task each row comes from, across the stages
    run, stage                   a run's settings
    legs, epochs, layout         one Task's rows, and which examples they hold
    task, examples, shaped       one Task's examples
    spans, data                  parts of documents; the cache

The terms of this package:

    phase      the steps from one Stage up to the next, and their settings
    stretch    a phase, with each Task's position in it
    schedule   which Task each row of a phase comes from
    leg        one Task's rows, from one change of its lengths or documents up to the next
    layout     which examples share a row. It has a slot of the right size for each example
    variant    one of the layouts that the epochs cycle through, where examples have random sizes
    place      a row's position in the order of its epoch
    unit       what an epoch gives once: a document, or an example of a user's own `shape`
    span       a run of tokens inside one unit
"""
