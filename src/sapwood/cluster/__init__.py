"""Distributed training on Ray: the worker runtime, and a `Collector` and a `Learner` built on it."""
