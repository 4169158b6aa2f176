"""The sections of a config: every key, with its default. `make docs` writes the reference from these docstrings."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sapwood.config.base import FilePath, Section, Text, locate, or_auto
from sapwood.config.choice import AdvantageChoice, LossChoice
from sapwood.config.permissions import is_offered_model, permit_code, permit_files
from sapwood.system.extras import require_extra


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


def _inspect_task(task: Any) -> Any:
    """A task of a package, or `file.py` or `file.py@task`, whose path becomes absolute."""
    permit_code(f"the Inspect task {task}")
    require_extra("inspect_ai", "inspect")
    if not isinstance(task, str) or not (file := task.partition("@")[0]).endswith(".py"):
        return task
    path = locate(getattr(task, "folder", Path()) / file)
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return f"{path}{task.removeprefix(file)}"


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


class LoopConfig(Section):
    iterations: PositiveInt = 30
    """Steps; each collects one batch."""
    batch_size: PositiveInt = 8
    """Groups per step."""
    group_size: PositiveInt = 8
    """Episodes of one task in a group."""
    num_substeps: PositiveInt = 1
    """Splits a batch, by whole groups, into this many optimizer steps."""
    epochs: PositiveInt = 1
    """Passes over each batch."""
    advantage: AdvantageChoice = Field(default_factory=lambda: AdvantageChoice.parse({}))
    """See [Algorithms](algorithms.md#advantages)."""
    loss: LossChoice = Field(default_factory=lambda: LossChoice.parse({}))
    """See [Algorithms](algorithms.md#losses)."""
    normalize_advantages: bool = False
    """Standardises the advantages over the batch."""
    aggregation: Literal["token_mean", "sequence_mean", "constant_length"] = "token_mean"
    """`token_mean`, `sequence_mean` or `constant_length`."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of a bonus for each token's entropy."""
    value_coef: PositiveFloat = 0.5
    """With a critic, the weight of its loss."""
    value_clip: PositiveFloat | None = 0.2
    """PPO's clip range for the value loss; `null` turns clipping off."""
    max_refills: NonNegativeInt = 0
    """Dynamic sampling: groups with equal rewards are masked, and up to this many more batches are drawn to replace
    them."""
    max_staleness: NonNegativeInt = 0
    """On a cluster, how many batches are [sampled ahead](cluster.md#asynchronous-training) of the update."""
    mask_cut_off: bool = False
    """Masks an episode if a reply hit the length limit."""
    length_penalty: NonNegativeFloat = 0.0
    """Subtracted from the reward for each token that the model chose."""
    beta_kl: NonNegativeFloat = 0.0
    """The weight of the [KL penalty](algorithms.md#kl) against the starting model."""
    kl_mode: Literal["reward", "loss"] = "reward"
    """`reward` or `loss`: where that penalty goes."""
    kl_target: PositiveFloat | None = None
    """Adapts `beta_kl` to hold the KL near this."""
    learning_rate: PositiveFloat = 3e-4
    """For AdamW, with betas 0.9 and 0.95 and epsilon 1e-8. Full fine-tuning needs a far lower one, such as 1e-5."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`constant`; or `linear` or `cosine`, which fall towards 0 at the end of `iterations`."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises linearly from 0."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clips the gradient's norm. 0 turns that off."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled weight decay."""

    @property
    def has_critic(self) -> bool:
        return self.advantage.traits.needs_values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.group_size == 1 and (self.advantage.traits.compares_group or self.max_refills):
            user = "max_refills" if self.max_refills else self.advantage.name
            raise ValueError(f"group_size must be at least 2: {user} compares a group's episodes with each other")
        if not self.has_critic:
            self.refuse_changed(("value_coef", "value_clip"), f"the advantage {self.advantage.name} has no critic")
        if self.advantage.traits.imitates:
            penalties = ("length_penalty", *(["beta_kl"] if self.kl_mode == "reward" else []))
            self.refuse_changed((*penalties, "normalize_advantages"), "supervised learning doesn't use the reward")
        if self.max_staleness and self.loss.traits.on_policy_only:
            raise ValueError(f"max_staleness needs a loss with importance weights, and {self.loss.name} has none")
        if self.kl_target and not self.beta_kl:
            raise ValueError("kl_target adapts beta_kl, which must start above 0")
        return self


class SamplingConfig(Section):
    max_new_tokens: PositiveInt = 256
    """The most tokens in a reply. The model's context also ends it. Neither this nor `stop` truncates `choices`."""
    temperature: float = 1.0
    """Must be above 0."""
    top_k: NonNegativeInt = 0
    """Keeps this many of the likeliest tokens. 0 turns it off."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Applied after temperature and top-k."""
    stop: tuple[Annotated[Text, Field(min_length=1)], ...] = ()
    """Strings that end a reply, besides the model's EOS tokens."""
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    """Tokens that end a reply."""

    @field_validator("stop", mode="before")
    @classmethod
    def _take_one_string(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _refuse_greedy(self) -> Self:
        if self.temperature <= 0 or self.top_k == 1:
            raise ValueError(
                "training needs a temperature above 0 and a top_k other than 1, or a group's samples would all be "
                "the same. Evaluation has its own eval.temperature."
            )
        return self


class EvalConfig(Section):
    every_steps: NonNegativeInt = 10
    """Steps between evaluations. One also runs before the first step and after the last. 0 turns evaluation off."""
    max_tasks: PositiveInt = 256
    """The most held-out tasks to score; always the same ones."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy. Above that, the run's top-k and top-p apply too."""
    samples: PositiveInt = 1
    """Episodes of each held-out task. Above 1, it needs a temperature and gives pass@k."""
    gifs: NonNegativeInt = 0
    """How many of a simulator's episodes to record in `eval/gifs/`."""
    inspect: tuple[Annotated[str, BeforeValidator(_inspect_task)], ...] = ()
    """[Inspect tasks](evaluation.md#inspect-ai) to score as well."""

    @field_validator("inspect", mode="before")
    @classmethod
    def _take_one_task(cls, tasks: Any) -> Any:
        return [tasks] if isinstance(tasks, str) else tasks

    @model_validator(mode="after")
    def _refuse_greedy_repeats(self) -> Self:
        if self.samples > 1 and not self.temperature:
            raise ValueError("samples above 1 need a temperature above 0, or they would all be the same")
        return self


class CheckpointConfig(Section):
    every_steps: NonNegativeInt = 10
    """Steps between checkpoints. The last step is always saved, and 0 saves only that."""
    keep_last: PositiveInt = 3
    """How many recent checkpoints to keep. Older ones are deleted."""
    keep_best: bool = False
    """Also saves and keeps the step with the highest held-out reward."""


class RolloutsConfig(Section):
    max_mb: NonNegativeFloat = 200.0
    """The size limit of the rollout log, over which its oldest files are deleted. 0 keeps none."""


class LogConfig(Section):
    every_steps: PositiveInt = 1
    """How often a line of progress is printed where there is no terminal. The run folder gets every step."""
    tensorboard: bool = False
    """[Copies the metrics](evaluation.md#tensorboard-and-weights--biases) to TensorBoard."""
    wandb_project: str | None = None
    """Copies the metrics to this Weights & Biases project."""

    @model_validator(mode="after")
    def _require_extras(self) -> Self:
        if self.wandb_project:
            permit_files("log to the server's W&B account")
        for is_on, name in ((self.tensorboard, "tensorboard"), (self.wandb_project, "wandb")):
            if is_on:
                require_extra(name, name)
        return self


class ScoringConfig(Section):
    timeout_seconds: PositiveFloat = 30.0
    """How long one call of your reward function may take."""
    workers: PositiveInt = 8
    """How many reward calls may run at once, each in its own process. Only one is used while calls take under 5 ms."""
