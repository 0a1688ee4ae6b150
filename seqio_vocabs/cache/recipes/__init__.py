"""What a Task is made from, and finding the cache that fits it. It needs no TensorFlow."""
