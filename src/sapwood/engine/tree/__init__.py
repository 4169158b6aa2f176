"""Prefix trees: of a batch, and of the sampler's cache."""
