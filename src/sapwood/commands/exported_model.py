"""Opens an export of a language model, as `SavedModel` opens a run's checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from sapwood.config.model import ModelConfig
from sapwood.config.peft_adapter import CONFIG_FILE, is_adapter, read_peft_config
from sapwood.core.errors import InputError
from sapwood.runs.export_record import RECORD_FILE, ExportRecord
from sapwood.runs.prompting import Prompting
from sapwood.runs.saved_model import SavedModel, is_lost

if TYPE_CHECKING:
    from sapwood.engine.model.base_model import Model
    from sapwood.engine.sampler.sampling_client import SamplingClient
    from sapwood.engine.trainer.training_client import TrainingClient


def is_export(folder: Path) -> bool:
    """True of any whole model or PEFT adapter that is not a checkpoint, since an older export is only that."""

    def has(*names: str) -> bool:
        return any((folder / name).is_file() for name in names)

    is_of_run = has("trainer_state.pt", "trainer_state.json", "metadata.json", "run.json")
    return has(RECORD_FILE, "config.json", CONFIG_FILE, "policy.pt2") and not is_of_run


@dataclass(frozen=True)
class ExportedModel:
    checkpoint: Path
    """The export's folder."""
    config: ModelConfig
    """Its `name` is an adapter's base, or else the folder itself, and then its `lora_rank` is 0."""
    record: ExportRecord | None

    @classmethod
    def open(cls, folder: Path) -> Self:
        record, path = ExportRecord.read(folder), folder.resolve()
        if (record and record.prompting is None) or (path / "policy.pt2").exists():
            raise InputError(f"{folder} holds an action policy, and this needs a language model")
        if not is_adapter(path):
            if not (path / "config.json").is_file():
                hint = " Sapwood doesn't run a GGUF. Export with --merge too." * any(path.glob("*.gguf"))
                raise InputError(f"{folder} has neither an adapter nor a transformers model.{hint}")
            return cls(path, ModelConfig.parse({"name": str(path), "lora_rank": 0}), record)
        adapter = read_peft_config(path)
        if not (base := adapter.base_model_name_or_path) or is_lost(base):
            fault = f"there is no model folder {base}" if base else "no base model is named"
            raise InputError(f"{folder / CONFIG_FILE}: {fault}. Set base_model_name_or_path in that file.")
        shape = {"lora_rank": adapter.rank, "lora_alpha": adapter.alpha}
        shape |= {"lora_head": "lm_head" in str(adapter.target_modules)}
        section = {"name": base, "quantization": record and record.base_quantization, **shape}
        # An adapter that has no experts must not get blank ones, which would be most of its size.
        has_experts = bool(adapter.target_parameters) or "experts." in str(adapter.target_modules)
        return cls(path, ModelConfig.parse(section | {"lora_experts": has_experts}), record)

    @property
    def base(self) -> ModelConfig:
        return self.config

    @property
    def prompting(self) -> Prompting:
        return (self.record and self.record.prompting) or Prompting()

    def sampler(self, base: "Model | None" = None) -> "SamplingClient":
        """Pass `base` to reuse the model that `config` names, if it is already loaded."""
        from sapwood.engine.sampler.sampling_client import SamplingClient
        from sapwood.text.factories import load_model

        base = base or load_model(self.config)
        is_whole = not self.config.lora_rank
        sampler = SamplingClient(base) if is_whole else self.client(base).save_weights_and_get_sampling_client()
        sampler.image_size = self.prompting.image_size
        return sampler

    def client(self, base: "Model") -> "TrainingClient":
        """For an adapter."""
        from sapwood.text.factories import new_client

        client = new_client(base, self.config)
        client.start_from(self.checkpoint)
        return client


TrainedModel = SavedModel | ExportedModel
