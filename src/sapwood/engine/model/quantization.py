"""4-bit base weights from bitsandbytes, as in Dettmers et al. 2023, "QLoRA"."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from sapwood.core.errors import InputError, suggest
from sapwood.system.extras import require_extra

FOUR_BIT_BYTES = 0.5 + 4 / 64
"""For each weight, with its share of a block's fp32 scale."""


def stored_quantization(config: Any) -> str | None:
    """How a checkpoint is quantised: `nf4` or `fp4` for 4-bit bitsandbytes, or else the method's name."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    if settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    method = settings.get("quant_method", "bitsandbytes")
    return "8-bit bitsandbytes" if settings.get("load_in_8bit") else getattr(method, "value", method)


def is_four_bit(quantization: str | None) -> bool:
    return quantization in ("nf4", "fp4")


def loading_options(name: str, config: Any, wanted: str | None, device: torch.device, dtype: Any) -> dict[str, Any]:
    """What `from_pretrained` needs to put each layer straight on the device in 4 bits. Empty for any other model."""
    stored = stored_quantization(config)
    if wanted not in (None, "nf4"):
        raise InputError(f"unknown quantization {wanted!r}. {suggest(str(wanted), ['nf4'])}")
    if wanted and stored not in (None, wanted):
        raise InputError(f"{name} is already quantised, as {stored}. Remove model.quantization.")
    if not is_four_bit(wanted or stored):
        return {}
    for package in "bitsandbytes", "accelerate":
        require_extra(package, "qlora")
    if stored:
        return {"device_map": {"": device}}
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=wanted, bnb_4bit_compute_dtype=dtype)
    return {"device_map": {"": device}, "quantization_config": settings}


def refuse_untrainable(name: str, quantization: str, module: nn.Module) -> None:
    """For weights that get no adapter. `transformers` dequantises some formats as it loads, and those can train."""
    if is_four_bit(quantization) or any(x.itemsize == 1 or not x.is_floating_point() for x in module.parameters()):
        advice = "Train an adapter" if is_four_bit(quantization) else "Train an adapter on a 4-bit bitsandbytes model"
        raise InputError(f"{name} is quantised ({quantization}), so its own weights can't train. {advice} instead.")


def is_packed(weight: Tensor | None) -> bool:
    return getattr(weight, "quant_state", None) is not None


@contextmanager
def refusing_direct_reads(name: str, module: nn.Module) -> Iterator[None]:
    """Wraps a first forward. A model that uses a layer's `weight` itself fails on packed ones, or replaces them."""
    packed = {key: x for key, x in module.named_parameters() if is_packed(x)}
    try:
        yield
    except RuntimeError as error:
        if not packed or isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(f"{name} failed a trial when quantised to 4 bits: {error}") from error
    if any(module.get_parameter(key) is not x for key, x in packed.items()):
        raise InputError(f"{name} can't be quantised to 4 bits, since its own code rewrites its weights")


def four_bit_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """Unlike `Linear4bit.forward`, this never repacks the weights for a CPU kernel that has no backward."""
    from bitsandbytes import matmul_4bit  # type: ignore[attr-defined]

    weight.quant_state.dtype = x.dtype  # or backward would round the weights to the dtype that they were saved in
    return matmul_4bit(x.contiguous(), weight.t(), quant_state=weight.quant_state, bias=bias)


def dequantize(module: Any) -> list[nn.Module]:
    """Turns a 4-bit model into a plain one that computes the same. Returns the new layers, which are in fp32."""
    from bitsandbytes.functional import dequantize_4bit

    unpacked = []
    for name, layer in list(module.named_modules()):
        if is_packed(weight := layer._parameters.get("weight")):
            weight.quant_state.dtype = torch.float32
            matrix = dequantize_4bit(weight.data, weight.quant_state)
            with torch.device("meta"):
                is_linear = layer.source_cls is nn.Linear  # or else it is GPT-2's Conv1D, which is transposed
                plain = layer.source_cls(*(matrix.T.shape if is_linear else matrix.shape))
            plain.weight = nn.Parameter(matrix if is_linear else matrix.T.contiguous(), requires_grad=False)
            plain.bias = layer.bias
            module.set_submodule(name, plain)
            unpacked.append(plain)
    module.hf_quantizer.remove_quantization_config(module)
    vars(module).pop("_weight_conversions", None)  # some versions keep those that read 4 bits, and fail to save
    return unpacked
