"""What a run and a job report. These are dicts at run time, because users get them as JSON, YAML or CSV."""

from collections.abc import Callable
from typing import Any, NotRequired, TypedDict


class SavedLoop(TypedDict):
    iterations: int
    batch_size: int
    group_size: int
    advantage: dict[str, Any]
    beta_kl: float
    kl_target: float | None


class SavedConfig(TypedDict):
    """What readers use of `config.yaml`. They can't validate it as a `Config`, which would import the user's code."""

    model: dict[str, Any]
    env: dict[str, Any]
    loop: SavedLoop
    eval: dict[str, Any]
    chat: NotRequired[dict[str, Any]]
    sampling: NotRequired[dict[str, Any]]
    policy: NotRequired[dict[str, Any]]
    warm_start: NotRequired[dict[str, Any] | None]
    teacher: NotRequired[dict[str, Any] | None]


def warm_steps(config: SavedConfig) -> int:
    return int((config.get("warm_start") or {}).get("steps", 0))


def total_steps(config: SavedConfig) -> int:
    """`loop.iterations` counts only the steps after any warm start."""
    return warm_steps(config) + config["loop"]["iterations"]


class StepMetrics(TypedDict):
    """The keys of a line of `metrics.jsonl` that code reads. Learners, losses and environments add others."""

    step: int
    reward: float | None
    kl: float | None
    beta_kl: float
    loss: float | None
    grad_norm: float | None
    updates: int
    episodes: int
    episodes_masked: int
    step_seconds: float
    reward_std: float | None
    groups_constant: int
    groups_single: int
    teacher_kl: NotRequired[float]


OnStep = Callable[[StepMetrics], None]


class HeldOutScores(TypedDict):
    """A row of an evaluation's CSV, besides the environment's own metrics."""

    global_step: int
    episodes: int
    reward_mean: float | None
    reward_std: float | None
    reward_low: float | None
    reward_high: float | None


class Figure(TypedDict):
    """A held-out score or a gain, with its 95% interval."""

    step: int
    mean: float | None
    low: float | None
    high: float | None
    text: str
    offline: bool
    """Whether `sapwood eval` scored that step."""


class RunResult(TypedDict):
    """A run's `Account`, for a page or a client. `gain` is from `first` to `latest`."""

    state: str
    headline: str
    error: str | None
    first: Figure | None
    latest: Figure | None
    gain: Figure | None
    warm_start_steps: int
    warm_start: Figure | None
    """The score after the warm start's last step, once there is a later one."""
    rl_gain: Figure | None
    """From `warm_start` to `latest`."""
    breaks: list[dict[str, Any]]
    notes: list[str]


class JobStatus(TypedDict):
    job_id: str
    status: str
    created: float
    model: str
    step: int
    reward: float
    loss: float
    progress: dict[str, int]
    held_out: HeldOutScores | None
    result: RunResult | None
    findings: list[dict[str, str]]
    final_reward: float | None
    model_id: str | None
    checkpoints: list[dict[str, Any]]
    run_folder: str
    error: str | None
