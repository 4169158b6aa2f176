"""Demonstrations for behaviour cloning: an `.npz` file, a LeRobot data set, or the environment's scripted expert."""
