"""Circuits: their rules, their evidence, their interchange formats and their pictures."""
