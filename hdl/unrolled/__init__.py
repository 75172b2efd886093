"""The unrolled engine: a pipeline with its own adders for every neuron."""
