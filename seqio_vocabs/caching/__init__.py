"""The job that writes a cache, and its verification. `data` reads caches, and needs no Beam."""
