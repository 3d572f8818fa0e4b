"""What can be named and claimed. Nothing here needs torch."""
