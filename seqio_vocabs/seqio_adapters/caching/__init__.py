"""Gives registered Tasks to the cache job."""
