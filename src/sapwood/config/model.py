"""The `model` section of a config. `make docs` writes the reference from these docstrings."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sapwood.config.base import FilePath, Section, locate, or_auto
from sapwood.config.peft_adapter import is_adapter, is_foreign_adapter, read_peft_config
from sapwood.config.permissions import is_offered_model


def _is_written_like_a_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1


def _model_name(name: Any) -> Any:
    """A folder becomes absolute. Anything else that isn't written like a path is left for the hub."""
    if not isinstance(name, str):
        return str(locate(name)) if hasattr(name, "__fspath__") else name
    if is_offered_model(name):
        return str(name)
    if locate(name).is_dir():
        return str(locate(name))
    if _is_written_like_a_path(name) or not name:
        raise ValueError(f"there is no model folder {locate(name)}")
    return name


ModelName = Annotated[str, BeforeValidator(_model_name)]
DEVICE_PATTERN = r"^(auto|cpu|mps|cuda(:\d+)?)$"
MIXTURE_KEYS = {"lora_experts", "lora_routers"}
ADAPTER_KEYS = {"lora_rank", "lora_alpha", "lora_attention", "lora_mlp", "lora_head", *MIXTURE_KEYS}


class ModelConfig(Section):
    name: ModelName = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id or a folder, which may be [a PEFT adapter's](weights.md#starting-from-an-adapter). No code from it is
    run."""
    init_from: FilePath | None = None
    """A run, a checkpoint or a PEFT adapter to [start from](warm-start.md#from-other-chats), which is then the
    KL reference."""
    lora_rank: NonNegativeInt = 16
    """The adapter's rank, on every layer that it adapts. 0 trains all weights."""
    lora_alpha: PositiveFloat = 32.0
    """The adapter's output is scaled by alpha / rank."""
    lora_attention: bool = True
    """Adapts the attention layers."""
    lora_mlp: bool = True
    """Adapts the rest of each block."""
    lora_head: bool = False
    """Adapts the output head too."""
    lora_experts: Annotated[bool | Literal["auto"], or_auto("true or false")] = "auto"
    """With `lora_mlp`, adapts each of a mixture's [routed experts](weights.md#mixtures-of-experts). `auto` does so
    unless an `engine` samples."""
    lora_routers: bool | Literal["linear"] = False
    """With `lora_mlp`, adapts a mixture's routers. `linear` takes only those that are linear modules, as Gemma 4's."""
    quantization: Literal["nf4"] | None = None
    """Quantises the base model's linear layers [to 4 bits](weights.md#4-bit-bases-qlora) as it loads. A 4-bit folder
    needs no key."""
    device: Annotated[str, Field(pattern=DEVICE_PATTERN)] = "auto"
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
    activation_cache_gb: Annotated[NonNegativeFloat | Literal["auto"], or_auto("a number of 0 or more")] = "auto"
    """On a CPU, the most memory for [keeping the sampler's activations](cpu.md#memory), which spares the update a
    forward pass. `auto` is half of what is spare when the run starts."""
    max_seq_length: PositiveInt | None = None
    """The most tokens in a prompt and its reply. By default the model's context."""
    image_size: PositiveInt | None = None
    """The side, in pixels, that [images](images.md#resolution) are read at, or for Qwen and Gemma 4 that of a square
    of the most area. By default the model's own."""
    cuda_graphs: Annotated[bool | Literal["auto"], or_auto("true or false")] = "auto"
    """On a GPU, replays each decoding step as a CUDA graph. `auto` does so if the model allows it, and with true it is
    an error if not."""
    fast_paths: bool = True
    """False takes the plain `tree` back end in place of `cpu` or `cuda`, to rule their kernels out as a cause."""

    @model_validator(mode="after")
    def _refuse_ignored_keys(self) -> Self:
        if self.lora_rank == 0:
            self.refuse_changed(tuple(sorted(ADAPTER_KEYS - {"lora_rank"})), "lora_rank is 0, which trains all weights")
            if self.quantization:
                raise ValueError(f"lora_rank can't be 0, since weights quantised to {self.quantization} can't train")
        if not self.lora_mlp:
            self.refuse_changed(("lora_routers",), "lora_mlp is false")
            if self.lora_experts is True:
                raise ValueError("lora_experts would be ignored, because lora_mlp is false")
        return self

    def for_engine(self) -> Self:
        """The settings where a remote engine samples, which can't be sent an adapter on experts."""
        return self.model_copy(update={"lora_experts": False}) if self.lora_experts == "auto" else self


def with_adapter_keys(section: dict[str, Any]) -> dict[str, Any]:
    """An adapter given as `name` becomes `init_from`. It supplies its base model, rank and alpha."""
    try:
        name, start = _model_name(section.get("name")), locate(section.get("init_from"))
    except ValueError:  # the key's own check reports it
        return section
    if isinstance(name, str) and Path(name).is_absolute() and is_adapter(Path(name)):
        if start:
            raise ValueError("model.name is an adapter, so model.init_from can't be set too. Name its base model.")
        start, section = Path(name), {key: x for key, x in section.items() if key != "name"} | {"init_from": name}
    elif not (isinstance(start, Path) and is_foreign_adapter(start)) or {"name", *ADAPTER_KEYS} <= section.keys():
        return section
    adapter = read_peft_config(start)
    keys: dict[str, Any] = {"lora_rank": adapter.rank, "lora_alpha": adapter.alpha}
    keys["lora_head"] = "lm_head" in str(adapter.target_modules)
    if "name" not in section:
        base = adapter.base_model_name_or_path or ""
        if not base or (_is_written_like_a_path(base) and not locate(base).is_dir()):
            found = f"was made for {base}, which is not here" if base else "doesn't name its base model"
            raise ValueError(f"{start} {found}. Give that model as model.name, and the adapter as model.init_from.")
        keys["name"] = base
    if section.get("lora_rank") == 0:
        raise ValueError(f"{start} is an adapter, so model.lora_rank can't be 0. To train all weights, merge it first.")
    return keys | section
