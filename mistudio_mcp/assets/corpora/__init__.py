"""Text to capture and train on."""
