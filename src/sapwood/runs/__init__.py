"""The run folder: checkpoints, metrics, rollouts, the diagnosis and plots."""
