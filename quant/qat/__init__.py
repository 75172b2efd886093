"""Quantization-aware training: a student network is pruned for its area cost, then binarized."""
