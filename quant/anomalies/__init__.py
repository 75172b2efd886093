"""Autoencoders as anomaly detectors, whose output is the summed squared reconstruction error."""
