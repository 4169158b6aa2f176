"""Sampling from a vLLM or SGLang server."""
