"""Parallelism strategies, applied to a model from outside: data, FSDP and tensor."""
