"""The `control` section, and the defaults that differ where the environment is a simulator or a robot."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sapwood.config.base import FilePath, Section


class WorldModelConfig(Section):
    every_steps: PositiveInt = 5
    real_batch_size: PositiveInt = 2
    rollout_steps: PositiveInt | None = None
    members: PositiveInt = 5
    hidden: tuple[PositiveInt, ...] = (64, 64)
    updates: PositiveInt = 1000
    learning_rate: PositiveFloat = 3e-3
    max_transitions: PositiveInt = 200_000


class ControlConfig(Section):
    horizon: PositiveInt | None = None
    """Decisions collected from each environment per step: 256 for PPO. `null` runs whole episodes."""
    num_envs: PositiveInt | None = None
    """With whole episodes, how many run at once. By default 16."""
    max_episode_steps: PositiveInt = 10_000
    """A time limit, besides the environment's own."""
    reward: Literal["environment", "success"] = "environment"
    """`environment`, or `success`: 1 at the first success, which ends a training episode."""
    scale_rewards: bool = True
    """With a critic, divides rewards by the running std of returns, and clips them at 10. Logs are unscaled."""
    demonstrations: FilePath | None = None
    """A LeRobot data set's folder or an `.npz` file, [to clone](demonstrations.md)."""
    demonstration_columns: dict[str, str] = Field(default_factory=dict)
    """The [column](demonstrations.md#columns) for `action`, `state` or a camera, where names don't settle it."""
    expert_episodes: NonNegativeInt = 0
    """Clones this many episodes of the environment's scripted expert."""
    expert_noise: NonNegativeFloat = 0.0
    """Noise on the expert's executed actions but not the cloned ones, so it shows how to recover. In units of half an
    action's range."""
    micro_batch_size: PositiveInt | None = None
    """The most decisions in one pass of the policy. A substep adds up its passes' gradients, so this changes only
    memory and speed. By default a whole substep, or a [published policy's](vla.md#memory) own size."""
    critic_learning_rate: PositiveFloat | None = None
    """For the policy's `critic` or `value_head`, on the same schedule. By default `loop.learning_rate`."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The decay of Adam's mean squared gradient."""
    adam_eps: PositiveFloat = 1e-5
    """Adam's epsilon. A large policy's gradients are small, and need about 1e-8."""
    world_model: WorldModelConfig | None = None
    """Trains mostly in a [learnt simulator](embodied.md#the-world-model)."""

    @property
    def is_cloning(self) -> bool:
        return bool(self.demonstrations or self.expert_episodes)


_UPDATE = {"epochs": 10, "num_substeps": 32, "max_grad_norm": 0.5}
_PPO = {"advantage": "gae", "group_size": 1, "normalize_advantages": True}
CONTROL_EVAL = {"max_tasks": 20}
SUPERVISED_LOOP = {"advantage": "imitate", "loss": "cross_entropy", "group_size": 1}


def with_control_defaults(data: dict[str, Any], is_large: bool) -> dict[str, Any]:
    """The usual PPO of Schulman et al. 2017, unless there are demonstrations or another advantage is chosen."""
    given = {name: data.get(name) or {} for name in ("model", "loop", "control", "eval")}
    if not all(isinstance(section, dict) for section in given.values()):
        return data
    model = {} if is_large else {"device": "cpu"}
    usual: dict[str, Any] = {"model": model, "loop": _UPDATE, "control": {}, "eval": CONTROL_EVAL}
    advantage = given["loop"].get("advantage", {})
    advantage = {"name": advantage} if isinstance(advantage, str) else advantage
    if given["control"].get("demonstrations") or given["control"].get("expert_episodes"):
        usual["loop"] = _UPDATE | SUPERVISED_LOOP
    elif isinstance(advantage, dict) and advantage.get("name", "gae") == "gae":
        usual |= {"loop": _UPDATE | _PPO, "control": {"horizon": 256}}
        given["loop"] = given["loop"] | {"advantage": {"name": "gae", "gamma": 0.99} | advantage}
    return data | {name: usual[name] | given[name] for name in given}
