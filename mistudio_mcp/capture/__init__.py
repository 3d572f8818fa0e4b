"""Recording which SAE features fire on which tokens."""
