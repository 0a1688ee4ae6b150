"""What each trainer needs to read a deterministic dataset. Only the adapters for T5X load TensorFlow."""
