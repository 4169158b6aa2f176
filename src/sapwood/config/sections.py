"""The sections of a config: every key, with its default. docs/configuration.md says what each one means."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from sapwood.config.base import FilePath, Section, Text, locate
from sapwood.config.choice import AdvantageChoice, LossChoice
from sapwood.config.permissions import is_offered_model, permit_code, permit_files
from sapwood.extras import require_extra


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


class ModelConfig(Section):
    name: ModelName = "HuggingFaceTB/SmolLM2-135M-Instruct"
    init_from: FilePath | None = None
    lora_rank: NonNegativeInt = 16
    lora_alpha: PositiveFloat = 32.0
    lora_attention: bool = True
    lora_mlp: bool = True
    lora_head: bool = False
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    share_prefixes: bool = True
    gradient_checkpointing: bool = False
    token_budget: PositiveInt = 1536
    kv_cache_gb: PositiveFloat = 2.0
    max_seq_length: PositiveInt | None = None
    image_size: PositiveInt | None = None
    cuda_graphs: bool = False

    @model_validator(mode="after")
    def _refuse_ignored_keys(self) -> Self:
        if self.lora_rank == 0:
            keys = ("lora_alpha", "lora_attention", "lora_mlp", "lora_head")
            self._refuse_changed(keys, "lora_rank is 0, which trains all weights")
        return self


class LoopConfig(Section):
    iterations: PositiveInt = 30
    batch_size: PositiveInt = 8
    group_size: PositiveInt = 8
    num_substeps: PositiveInt = 1
    epochs: PositiveInt = 1
    advantage: AdvantageChoice = Field(default_factory=lambda: AdvantageChoice.parse({}))
    loss: LossChoice = Field(default_factory=lambda: LossChoice.parse({}))
    normalize_advantages: bool = False
    aggregation: Literal["token_mean", "sequence_mean", "constant_length"] = "token_mean"
    entropy_coef: NonNegativeFloat = 0.0
    value_coef: PositiveFloat = 0.5
    value_clip: PositiveFloat | None = 0.2
    max_refills: NonNegativeInt = 0
    max_staleness: NonNegativeInt = 0
    mask_cut_off: bool = False
    length_penalty: NonNegativeFloat = 0.0
    beta_kl: NonNegativeFloat = 0.0
    kl_mode: Literal["reward", "loss"] = "reward"
    kl_target: PositiveFloat | None = None
    learning_rate: PositiveFloat = 3e-4
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    max_grad_norm: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0

    @property
    def has_critic(self) -> bool:
        return getattr(self.advantage.entry, "needs_values", False)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.group_size == 1 and (self.advantage.name in ("grpo", "rloo") or self.max_refills):
            user = "max_refills" if self.max_refills else self.advantage.name
            raise ValueError(f"group_size must be at least 2: {user} compares a group's episodes with each other")
        if not self.has_critic:
            self._refuse_changed(("value_coef", "value_clip"), f"the advantage {self.advantage.name} has no critic")
        if self.advantage.name == "imitate":
            penalties = ("length_penalty", *(["beta_kl"] if self.kl_mode == "reward" else []))
            self._refuse_changed((*penalties, "normalize_advantages"), "supervised learning doesn't use the reward")
        if self.max_staleness and self.loss.name in ("cross_entropy", "dro"):
            raise ValueError(f"max_staleness needs a loss with importance weights, and {self.loss.name} has none")
        if self.kl_target and not self.beta_kl:
            raise ValueError("kl_target adapts beta_kl, which must start above 0")
        return self


class SamplingConfig(Section):
    max_new_tokens: PositiveInt = 256
    temperature: float = 1.0
    top_k: NonNegativeInt = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    stop: tuple[Annotated[Text, Field(min_length=1)], ...] = ()
    stop_token_ids: tuple[NonNegativeInt, ...] = ()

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
    max_tasks: PositiveInt = 256
    temperature: NonNegativeFloat = 0.0
    samples: PositiveInt = 1
    gifs: NonNegativeInt = 0
    inspect: tuple[Annotated[str, BeforeValidator(_inspect_task)], ...] = ()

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
    keep_last: PositiveInt = 3
    keep_best: bool = False


class RolloutsConfig(Section):
    max_mb: NonNegativeFloat = 200.0


class LogConfig(Section):
    every_steps: PositiveInt = 1
    tensorboard: bool = False
    wandb_project: str | None = None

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
    workers: PositiveInt = 8
