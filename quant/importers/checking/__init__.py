"""Compares an imported network with an independent evaluator of its source model."""
