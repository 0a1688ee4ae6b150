"""What a Task makes of its records, in NumPy."""
