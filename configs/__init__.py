"""Gin files, for `include 'seqio_vocabs/configs/...'`. Gin finds them only in a package."""
