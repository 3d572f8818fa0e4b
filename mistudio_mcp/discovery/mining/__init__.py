"""Finding candidate edges in a capture."""
