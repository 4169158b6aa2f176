"""Log-probs, entropies and values of given tokens, for the trainer and the sampler."""
