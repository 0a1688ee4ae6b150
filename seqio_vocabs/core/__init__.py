"""What every other package builds on: errors, the description of a tokenizer, its layout, and files."""
