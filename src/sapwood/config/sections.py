"""The sections of a config: every key, with its default. `make docs` writes the reference from these docstrings."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sapwood.config.base import Section, Text, locate, or_auto
from sapwood.config.choice import AdvantageChoice, LossChoice
from sapwood.config.permissions import permit_code, permit_files
from sapwood.system.extras import require_extra

AUTO_TIS_CAP = 2.0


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


class LoopConfig(Section):
    iterations: NonNegativeInt = 30
    """Steps; each collects one batch. They follow any `warm_start`, and 0 runs only that."""
    batch_size: PositiveInt = 8
    """Groups per step."""
    group_size: PositiveInt = 8
    """Episodes of one task in a group."""
    balance_classes: bool = False
    """[Classes take turns](tasks.md#balanced-batches) in a batch, however many tasks each has. A task's class is its
    answer."""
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
    tis_cap: Annotated[Annotated[float, Field(ge=1)] | Literal["auto"] | None, or_auto("1 or more, null")] = "auto"
    """The cap on the [importance weights](algorithms.md#truncated-importance-sampling) that correct for the gap between
    sampler and trainer; `null` turns them off. `auto` is 2 with an `engine` in half precision, and otherwise off."""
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

    def resolved_tis_cap(self, has_half_precision_engine: bool) -> float | None:
        if self.tis_cap != "auto":
            return self.tis_cap
        return AUTO_TIS_CAP if has_half_precision_engine and not self.advantage.traits.imitates else None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.group_size == 1 and (self.advantage.traits.compares_group or self.max_refills):
            user = "max_refills" if self.max_refills else self.advantage.name
            raise ValueError(f"group_size must be at least 2: {user} compares a group's episodes with each other")
        if not self.has_critic:
            self.refuse_changed(("value_coef", "value_clip"), f"the advantage {self.advantage.name} has no critic")
        if self.advantage.traits.imitates or self.advantage.traits.ignores_reward:
            user = "supervised learning" if self.advantage.traits.imitates else self.advantage.name
            penalties = ("length_penalty", *(["beta_kl"] if self.kl_mode == "reward" else []))
            self.refuse_changed((*penalties, "normalize_advantages"), f"{user} doesn't use the reward")
        if self.tis_cap not in ("auto", None) and (self.advantage.traits.imitates or not self.iterations):
            cause = "supervised learning has no sampler to correct for" if self.iterations else "iterations is 0"
            raise ValueError(f"tis_cap would be ignored, because {cause}")
        if self.max_staleness and self.loss.traits.on_policy_only:
            raise ValueError(f"max_staleness needs a loss with importance weights, and {self.loss.name} has none")
        if self.kl_target and not self.beta_kl:
            raise ValueError("kl_target adapts beta_kl, which must start above 0")
        return self


class ChatConfig(Section):
    template_options: dict[str, JsonValue] = Field(default_factory=dict)
    """[Variables for the model's chat template](chat.md#template-options), such as `enable_thinking: false` or
    `reasoning_effort: low`."""
    allowed_special: tuple[str, ...] = ()
    """Special tokens that stay tokens [where a message spells them](chat.md#text-that-spells-a-control-token), such as
    Qwen-VL's `<|box_start|>`."""
    version: Literal[1, 2] = 2
    """1 gives [the prompts of the first release](chat.md#older-runs). A run made by that release has it."""

    @field_validator("template_options")
    @classmethod
    def _check_switch(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if not isinstance(switch := options.get("enable_thinking", True), bool):
            raise ValueError(f"enable_thinking must be true or false, not {switch!r}")
        return options


class SamplingConfig(Section):
    max_new_tokens: PositiveInt = 256
    """The most tokens in a reply. The model's context also ends it. Neither this nor `stop` truncates `choices`."""
    thinking_budget: NonNegativeInt | None = None
    """After this many tokens, a [thought](chat.md#a-thinking-budget) is closed, so that the reply has an answer."""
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
    def _leave_room_to_answer(self) -> Self:
        if self.thinking_budget is not None and self.thinking_budget >= self.max_new_tokens:
            raise ValueError(f"thinking_budget leaves no room to answer, with max_new_tokens {self.max_new_tokens}")
        return self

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
    timeout_seconds: PositiveFloat = 3600.0
    """How long an episode may [hang](failures.md#hangs), and one call of a simulator may take. Waiting for the model,
    a reward, a tool or a task app doesn't count."""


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
