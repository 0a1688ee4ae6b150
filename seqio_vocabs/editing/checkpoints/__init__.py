"""Moves a whole checkpoint to another vocabulary."""
