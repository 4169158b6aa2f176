"""Simulators and robots, behind `BatchedEnv`."""
