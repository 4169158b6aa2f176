"""Rolls out an action policy in a batched environment."""
