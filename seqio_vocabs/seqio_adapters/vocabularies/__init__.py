"""The `seqio.Vocabulary` subclasses, and what they offer beyond encoding."""
