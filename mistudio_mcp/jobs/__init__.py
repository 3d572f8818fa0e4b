"""The job queue and the in-process executor."""
