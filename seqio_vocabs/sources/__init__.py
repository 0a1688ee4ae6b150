"""Where records come from: the readers of files, and which host reads what."""
