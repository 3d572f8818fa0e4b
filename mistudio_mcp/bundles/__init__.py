"""A circuit with all that is needed to check it on another machine."""
