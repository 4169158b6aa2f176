"""Triton kernels for the recurrent layers of hybrid models, such as Qwen3.5."""
