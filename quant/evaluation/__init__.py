"""Measurement of the accuracy that a model loses against the source model."""
