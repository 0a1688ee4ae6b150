"""A cache on disk: its manifest, its shards and how it is put in place."""
