"""SAEs: finding, loading and training them."""
