"""Which settings are stored with a cache or a run, and how they are compared with the present ones."""
