"""The tf.data stream: reading, the steps of a Task, and saved iterators. Its chains of ops are frozen."""
