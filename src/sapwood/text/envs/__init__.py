"""Environments for language models."""
