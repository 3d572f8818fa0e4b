"""The benchmark: each stage beside the usual way of doing it."""
