"""Caches: their format in `store/`, finding the one that fits a Task in `recipes/`, and writing them in `job/`."""
