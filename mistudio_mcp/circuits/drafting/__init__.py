"""Turning the parts that a caller gives into a structure. What is left out stays as it was."""
