"""The job that writes a cache, and its verification. Reading a cache needs neither."""
