"""The Pareto front of a sweep, its plot, and the workers that create its points."""
