"""Behaviours: prompts with their answers, and whether a model shows them."""
