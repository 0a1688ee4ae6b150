"""Rows by their number: a global shuffle that is a pure function of the caches, the settings and the seed."""
