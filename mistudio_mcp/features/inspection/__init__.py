"""Looking at the model on one prompt. It is an observation, and no evidence."""
