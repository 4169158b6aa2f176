"""Workers, groups, placement and channels on Ray. It knows nothing of RL."""
