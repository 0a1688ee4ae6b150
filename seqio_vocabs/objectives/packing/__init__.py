"""Which examples share a row, and the features that a model gets of it."""
