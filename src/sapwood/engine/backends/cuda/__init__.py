"""Kernels and graphs for NVIDIA GPUs."""
