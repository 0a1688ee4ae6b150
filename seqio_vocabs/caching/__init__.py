"""The job that writes a cache, and its verification. `pipeline` reads caches, and needs no Beam."""
