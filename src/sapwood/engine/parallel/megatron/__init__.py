"""Training on megatron-core. Only `layout` can be imported without it."""
