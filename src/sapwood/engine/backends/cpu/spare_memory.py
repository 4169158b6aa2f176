"""How much memory the CPU's optional caches may take."""

from sapwood.engine.model.base_model import Model
from sapwood.system.memory import available_bytes


def spare_bytes(model: Model) -> int:
    """What is free beyond the larger of a full KV cache and an update, which don't overlap."""
    results = sum(layer.out_features for layer in model.linears.values() if layer is not model.head)
    update = 2 * model.token_budget * results * model.dtype.itemsize if model.trained_parameters else 0
    gradients_and_moments = 12 * model.trained_parameters
    return max(0, available_bytes() - max(model.kv_cache_bytes, update) - gradients_and_moments)
