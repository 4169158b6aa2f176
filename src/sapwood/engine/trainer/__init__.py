"""`TrainingClient`: passes, losses and optimizer state."""
