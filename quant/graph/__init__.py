"""The float model: a computation graph with reverse-mode differentiation (the dual graph)."""
