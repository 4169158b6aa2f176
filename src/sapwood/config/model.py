"""The `model` section of a config. `make docs` writes the reference from these docstrings."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic.types import NonNegativeInt, PositiveFloat, PositiveInt

from sapwood.config.base import FilePath, Section, locate, or_auto
from sapwood.config.permissions import is_offered_model


def _model_name(name: Any) -> Any:
    """A folder becomes absolute. Anything else that isn't written like a path is left for the hub."""
    if not isinstance(name, str):
        return str(locate(name)) if hasattr(name, "__fspath__") else name
    if is_offered_model(name):
        return str(name)
    if locate(name).is_dir():
        return str(locate(name))
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or not name:
        raise ValueError(f"there is no model folder {locate(name)}")
    return name


ModelName = Annotated[str, BeforeValidator(_model_name)]
ADAPTER_KEYS = {"lora_rank", "lora_alpha", "lora_attention", "lora_mlp", "lora_head"}


class ModelConfig(Section):
    name: ModelName = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id or a folder. No code from it is run."""
    init_from: FilePath | None = None
    """A run or checkpoint to [start from](algorithms.md#a-supervised-warm-start), which is then the KL reference."""
    lora_rank: NonNegativeInt = 16
    """The adapter's rank, on every linear layer of the blocks, but not on an MoE's fused experts. 0 trains all
    weights."""
    lora_alpha: PositiveFloat = 32.0
    """The adapter's output is scaled by alpha / rank."""
    lora_attention: bool = True
    """Adapts the attention layers."""
    lora_mlp: bool = True
    """Adapts the rest of each block."""
    lora_head: bool = False
    """Adapts the output head too."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` is `cuda` if there is one, and otherwise `cpu`. It also keeps the `mlp`
    and `flow` policies on the CPU when their simulators step there, unless a cluster places them."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`bfloat16` on a CUDA device that has it, else `float32`. Trained weights and Adam's state are always fp32."""
    share_prefixes: bool = True
    """Computes a shared prefix once. False gives every call its own sequence, for comparison."""
    gradient_checkpointing: bool = False
    """Recomputes each layer in backward, for less memory and more time."""
    token_budget: Annotated[PositiveInt | Literal["auto"], or_auto("a whole number above 0")] = "auto"
    """Distinct tokens in one micro-batch. It bounds memory and changes no result beyond rounding. `auto` is what fits
    in a [GPU's free memory](gpu.md#memory), and otherwise 1,536. Running out of GPU memory halves it."""
    kv_cache_gb: Annotated[PositiveFloat | Literal["auto"], or_auto("a number above 0")] = "auto"
    """The most that the sampler's cache may take. Requests that don't fit wait their turn. `auto` is nearly all the
    free memory on a GPU, and otherwise 2."""
    max_seq_length: PositiveInt | None = None
    """The most tokens in a prompt and its reply. By default the model's context."""
    image_size: PositiveInt | None = None
    """The side, in pixels, that [images](images.md#resolution) are read at. By default the model's own."""
    cuda_graphs: Annotated[bool | Literal["auto"], or_auto("true or false")] = "auto"
    """On a GPU, replays each decoding step as a CUDA graph. `auto` does so if the model allows it, and with true it is
    an error if not."""
    fast_paths: bool = True
    """False takes the plain `tree` back end in place of `cpu` or `cuda`, to rule their kernels out as a cause."""

    @model_validator(mode="after")
    def _refuse_ignored_keys(self) -> Self:
        if self.lora_rank == 0:
            self.refuse_changed(tuple(sorted(ADAPTER_KEYS - {"lora_rank"})), "lora_rank is 0, which trains all weights")
        return self
