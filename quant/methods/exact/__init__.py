"""Bit-exact translation of an already quantized network into a design."""
