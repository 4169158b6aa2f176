"""Runs an agent that knows nothing of Sapwood: a Python function, or any command."""
