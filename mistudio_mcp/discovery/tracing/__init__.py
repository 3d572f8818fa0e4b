"""From a behaviour to a circuit."""
