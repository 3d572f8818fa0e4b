"""A circuit in Neuronpedia's graph format, which describes one prompt."""
