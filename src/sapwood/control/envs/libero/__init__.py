"""The `libero` environment: the manipulation benchmark of Liu et al. 2023, on the `hf-libero` package."""
