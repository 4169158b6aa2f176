"""`SamplingClient`, and the continuous batching behind it."""
