"""All that is built on SeqIO's classes: vocabularies, Tasks, streams and feature converters."""

# Importing Gin imports all of our modules, to register their names. That must not start in the middle of one of them.
import gin  # noqa: F401
