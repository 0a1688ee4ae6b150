"""Tokenizer files: finding them, reading each format into a Spec, and writing a Spec out."""
