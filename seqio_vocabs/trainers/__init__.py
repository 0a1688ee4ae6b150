"""What each trainer needs to read a deterministic dataset. Only the adapter for T5X loads TensorFlow."""
