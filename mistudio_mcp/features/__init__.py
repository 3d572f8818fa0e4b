"""Finding, reading, labelling and clustering features."""
