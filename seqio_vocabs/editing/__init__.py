"""Makes vocabularies: by adding words or by training. Carries embeddings from one to another."""
