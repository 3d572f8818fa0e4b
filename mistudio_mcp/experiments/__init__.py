"""Prompts, donors and nulls, from a corpus or from a behaviour."""
