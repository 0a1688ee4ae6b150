"""Programs that use nothing of ours. Each is run by its path, so another environment's Python can run it."""
