"""Bit-level netlists of LUTs and carry chains: construction, pipelining, area and emission."""
