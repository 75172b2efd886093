"""Quantization: from a float network and its data to an integer design."""
