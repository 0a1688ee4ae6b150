"""The tf.data stream: reading, the steps of a Task, and saved iterators. Its chains of ops are frozen."""

# Importing Gin imports all of our modules, to register their names. That must not start in the middle of one of them.
import gin  # noqa: F401
