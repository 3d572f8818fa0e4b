"""Steering a model with features: recording what it says, and calibrating the dial."""
