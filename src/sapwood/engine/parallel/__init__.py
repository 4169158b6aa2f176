"""Parallelism strategies, applied to a model from outside: data, FSDP, tensor, and Megatron's."""
