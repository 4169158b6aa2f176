"""The loop, which knows nothing of tokens or simulators, and its run folder."""
