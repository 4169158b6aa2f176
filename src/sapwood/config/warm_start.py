"""The `warm_start` and `teacher` sections, and the phases that a warm start divides a run into."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sapwood.config.base import FilePath, Section, Text
from sapwood.config.model import DEVICE_PATTERN, ModelName
from sapwood.config.sections import LoopConfig

Source = Literal["answers", "samples", "teacher"]
_INHERITED = {"learning_rate", "max_grad_norm", "weight_decay", "mask_cut_off", "balance_classes"}
"""The keys of `loop` that hold in a warm start too."""


class WarmStartConfig(Section):
    steps: PositiveInt = 100
    """Supervised steps. They are the run's first, and `loop.iterations` steps of RL follow them."""
    source: Source = "answers"
    """What to imitate: each task's answer, or the best of the model's own `samples` or of the `teacher`'s."""
    reply: Text | None = None
    """With `answers`, a template for the reply, such as `"{solution}"`. By default the task's answer."""
    batch_size: PositiveInt = 16
    """Tasks per step."""
    group_size: PositiveInt = 8
    """With `samples` or `teacher`, the episodes of each task that the best is chosen from."""
    min_reward: float | None = None
    """With those, the least reward worth imitating. By default any above 0, or above the lowest of its batch."""
    learning_rate: PositiveFloat | None = None
    """By default `loop.learning_rate`."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "linear"
    """As in `loop`, over the warm start's own steps."""
    warmup_steps: NonNegativeInt = 0
    """As in `loop`."""

    @model_validator(mode="after")
    def _refuse_ignored_keys(self) -> Self:
        if self.source == "answers":
            self.refuse_changed(("group_size", "min_reward"), "the source is answers, and nothing is sampled")
        else:
            self.refuse_changed(("reply",), f"the source is {self.source}")
        return self

    def as_loop(self, loop: LoopConfig) -> LoopConfig:
        """The settings with which the one loop runs these steps."""
        keys = loop.model_dump(include=_INHERITED) | {
            "iterations": self.steps,
            "loss": "cross_entropy",
            "tis_cap": None,
        }
        keys |= self.model_dump(
            include={"batch_size", "learning_rate", "lr_schedule", "warmup_steps"}, exclude_none=True
        )
        if self.source == "answers":
            return LoopConfig.parse(keys | {"advantage": "imitate", "group_size": 1})
        best = {"name": "best_of_group", "min_reward": self.min_reward}
        return LoopConfig.parse(keys | {"advantage": best, "group_size": self.group_size})


class TeacherConfig(Section):
    name: ModelName | None = None
    """A hub id, a model's or an adapter's folder, a run or a checkpoint. By default the student as it starts."""
    init_from: FilePath | None = None
    """A run, a checkpoint or an adapter, whose weights go on `name`."""
    hint: Annotated[Text, Field(min_length=1)] | None = None
    """A template, such as `"The answer is {answer}."`, that only the teacher sees after the user's first message."""
    kl_coef: NonNegativeFloat = 1.0
    """Each token's advantage gains this times the teacher's log-prob minus the student's. With 0, only a warm start
    uses the teacher."""
    quantization: Literal["nf4"] | None = None
    """As in `model`. By default that of its run, or the student's if it has the same base model."""
    device: Annotated[str, Field(pattern=DEVICE_PATTERN)] | None = None
    """By default the student's."""

    @model_validator(mode="after")
    def _require_a_difference(self) -> Self:
        if not (self.name or self.init_from or self.hint):
            raise ValueError("give a name, init_from or a hint. With none, the teacher is the student itself")
        return self


@dataclass(frozen=True)
class Phase:
    """A run's warm start, or its RL."""

    loop: LoopConfig
    offset: int = 0
    """How many of the run's steps come before it."""
    source: Source | None = None
    """What a warm start imitates. None in RL."""

    @property
    def last_step(self) -> int:
        return self.offset + self.loop.iterations

    @property
    def samples_policy(self) -> bool:
        return self.source in (None, "samples")
