"""Learning of outputs as weighted sums of small truth tables over one-bit input features."""
