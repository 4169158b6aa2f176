"""How much memory the CPU's optional caches may take."""

from sapwood.engine.model.base_model import Model
from sapwood.system.memory import available_bytes


def result_width(model: Model) -> int:
    """How many numbers the linear layers make for a token, without its logits."""
    return sum(layer.out_features for layer in model.linears.values() if layer is not model.head)


def spare_bytes(model: Model) -> int:
    """What is free beyond a full KV cache, a micro-batch's activations, and gradients and Adam's moments."""
    activations = 2 * model.token_budget * result_width(model) * model.dtype.itemsize
    return max(0, available_bytes() - model.kv_cache_bytes - activations - 16 * model.trained_parameters)
