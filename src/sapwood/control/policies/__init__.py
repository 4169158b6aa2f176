"""Action policies, behind `BasePolicy`."""
