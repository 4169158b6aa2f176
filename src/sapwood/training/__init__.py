"""The training loop, with its batches, schedules, evaluation and health checks."""
