"""The `seqio.Vocabulary` subclasses, and what they offer beyond encoding."""

# Importing Gin imports all of our modules, to register their names. That must not start in the middle of one of them.
import gin  # noqa: F401
