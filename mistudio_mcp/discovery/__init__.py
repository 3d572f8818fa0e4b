"""Mining a capture for associated features, and ranking them by attribution."""
