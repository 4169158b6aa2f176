"""π0 (Black et al. 2024) and π0.5 (Physical Intelligence 2025), from the folders that LeRobot writes."""
