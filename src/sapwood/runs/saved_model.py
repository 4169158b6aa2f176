"""Opens a trained model: given a run folder or one of its checkpoints, finds the weights and the base model."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.config.model import ModelConfig
from sapwood.config.schema import CONTROL, TEXT, Domain
from sapwood.core.errors import InputError
from sapwood.runs.checkpoints import PruneGuard, all_checkpoints, examine, step_of
from sapwood.runs.prompting import Prompting
from sapwood.runs.run_folder import Run

if TYPE_CHECKING:
    from sapwood.engine.model.base_model import Model
    from sapwood.engine.sampler.sampling_client import SamplingClient
    from sapwood.engine.trainer.training_client import TrainingClient

log = logging.getLogger(__name__)


def find_checkpoint(path: Path, step: int | None = None) -> Path:
    """`path` if it is a checkpoint. For a run folder, the checkpoint at `step`, or else the newest intact one."""
    return _guarded_checkpoint(path, step)[0]


def _guarded_checkpoint(path: Path, step: int | None) -> tuple[Path, PruneGuard]:
    if any(path.glob("trainer_state.*")) or (path / "metadata.json").exists():
        found = [path]
    else:
        run = Run(path)
        run.identity()
        found = all_checkpoints(run.checkpoints_folder)
    wanted = [folder for folder in found if step in (None, step_of(folder))]
    for folder in reversed(wanted):
        guard = PruneGuard(folder)
        if (damage := examine(folder).damage) is None:
            return folder, guard
        if not folder.exists():  # the run is still training, and has just pruned it
            return _guarded_checkpoint(path, step)
        if len(wanted) == 1:
            raise InputError(f"{folder} is damaged: {damage}")
        log.warning("%s is damaged, so an earlier one is used: %s.", folder, damage)
    whole = ", ".join(str(each.step) for each in map(examine, found) if each.damage is None) or "none"
    raise InputError(f"{path} has no whole checkpoint{'' if step is None else f' of step {step}'}. Its steps: {whole}.")


def is_lost(model_name: str) -> bool:
    """Whether the model is a folder that is no longer there."""
    return Path(model_name).is_absolute() and not Path(model_name).is_dir()


@dataclass(frozen=True)
class SavedModel:
    """A run's checkpoint. Only the config's `model` is validated, so it opens without data, reward or secrets."""

    run: Run
    checkpoint: Path
    config: ModelConfig
    policy: Mapping[str, Any] | None = None
    """The `policy` section as it was saved, where the run trained an action policy."""
    guard: PruneGuard | None = field(default=None, compare=False, repr=False)

    @property
    def domain(self) -> Domain:
        return TEXT if self.policy is None else CONTROL

    @property
    def prompting(self) -> Prompting:
        if self.policy is not None or not self.run.exists():  # a Tinker checkpoint has no config
            return Prompting()
        return Prompting.of(self.run.saved_config())

    @classmethod
    def find(cls, path: str | Path, step: int | None = None) -> "SavedModel":
        checkpoint, guard = _guarded_checkpoint(Path(path).resolve(), step)
        run = Run(checkpoint.parent.parent)
        run.identity()
        # The machine that opens a model need not be the one that trained it.
        saved = run.saved_config()
        section = saved["model"] | {"device": "auto", "dtype": "auto"}
        lost = {"name": section.pop("name")} if is_lost(section.get("name", "")) else {}  # an adapter needs no base
        config = ModelConfig.parse(section, lambda _: str(run.config_path)).model_copy(update=lost)
        return cls(run, checkpoint, config, saved.get("policy"), guard)

    @property
    def base(self) -> ModelConfig:
        """The config to load the base model with."""
        if is_lost(self.config.name):
            raise InputError(
                f"{self.run.config_path}: there is no model folder {self.config.name}. If it has moved, set model.name "
                "in that file."
            )
        return self.config

    def sampler(self, base: "Model | None" = None) -> "SamplingClient":
        """A sampler with the checkpoint's weights. Pass `base` to reuse a base model that is already loaded."""
        if self.policy is not None:
            raise InputError(f"{self.run.folder} holds an action policy, which can't chat")
        sampler = self.client(base).save_weights_and_get_sampling_client()
        sampler.image_size = self.config.image_size
        return sampler

    def client(self, base: "Model | None" = None) -> "TrainingClient":
        from sapwood.text.factories import load_model, new_client

        client = new_client(base or load_model(self.base), self.config)
        client.load_state(self.checkpoint)
        return client
