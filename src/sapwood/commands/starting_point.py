"""What a run starts from: `model.init_from`, a teacher and a warm start. Once it has begun, they stay as they were."""

import logging
from pathlib import Path
from typing import Any

from sapwood.config.loading import Overrides, as_list, override_keys
from sapwood.config.model import ADAPTER_KEYS, MIXTURE_KEYS
from sapwood.config.peft_adapter import is_adapter, is_foreign_adapter, read_peft_config
from sapwood.config.schema import TEXT, Config
from sapwood.config.upgrade import read_saved_config
from sapwood.core.errors import InputError
from sapwood.runs.checkpoints import examine
from sapwood.runs.export_record import ExportRecord
from sapwood.runs.relocation import moved_paths
from sapwood.runs.run_folder import Run
from sapwood.runs.saved_model import SavedModel, is_lost

log = logging.getLogger(__name__)


def pin_start(config: Config) -> Config:
    """Resolves `model.init_from` to one checkpoint, since a run's newest checkpoint may change later."""
    config = pin_teacher(config)
    if config.model.init_from is None:
        return config
    if is_foreign_adapter(config.model.init_from):
        if config.domain is not TEXT:
            raise InputError(f"model.init_from is a PEFT adapter, which can't run in the environment {config.env.name}")
        read_peft_config(config.model.init_from)
        record = ExportRecord.read(config.model.init_from)
        if record and (trained := record.base_quantization) != config.model.quantization:
            log.warning(
                "%s was trained with model.quantization=%s, and this run's differs.",
                config.model.init_from,
                trained or "null",
            )
        return config
    saved = SavedModel.find(config.model.init_from)
    if saved.domain is not config.domain:
        trains = saved.domain.trains
        raise InputError(f"model.init_from holds {trains}, which can't run in the environment {config.env.name}")
    for key in sorted(ADAPTER_KEYS - MIXTURE_KEYS | {"quantization"}):
        if getattr(config.model, key) != getattr(saved.config, key):
            raise InputError(
                f"model.init_from has {key} {getattr(saved.config, key)}, so this run must too. To start from it with "
                "another shape, export it with --merge and use that folder as model.name."
            )
    return config.model_copy(update={"model": config.model.model_copy(update={"init_from": saved.checkpoint})})


def pin_teacher(config: Config) -> Config:
    """Resolves a teacher that is a run, a checkpoint or an adapter to its base model and one folder of weights."""
    if not (teacher := config.teacher):
        return config
    name, folder = teacher.name, teacher.init_from
    if name and (named := Path(name)).is_absolute() and _is_trained(named):
        if folder:
            raise InputError("teacher.name is a run or an adapter, so teacher.init_from must be null")
        name, folder = None, named
    if folder is None:
        return config
    if is_foreign_adapter(folder):
        record = ExportRecord.read(folder)
        base, quantization = read_peft_config(folder).base_model_name_or_path, record and record.base_quantization
    elif (saved := SavedModel.find(folder)).domain is not TEXT:
        raise InputError(f"{folder} holds {saved.domain.trains}, which can't teach a language model")
    else:
        folder, base, quantization = saved.checkpoint, name or saved.base.name, saved.config.quantization
    keys = {"name": name or base, "init_from": folder, "quantization": teacher.quantization or quantization}
    return config.model_copy(update={"teacher": teacher.model_copy(update=keys)})


def _is_trained(folder: Path) -> bool:
    return is_adapter(folder) or Run(folder).exists() or any(folder.glob("trainer_state.*"))


def with_own_start_as_teacher(config: Config) -> Config:
    """A teacher that is the student as it began is read from the run's step 0, which outlasts `model.init_from`."""
    teacher = config.teacher
    if not (teacher and config.model.init_from and config.output_dir) or teacher.name or teacher.init_from:
        return config
    if (start := examine(Run(config.output_dir).checkpoint_path(0))).damage:
        return config
    return config.model_copy(update={"teacher": teacher.model_copy(update={"init_from": start.path})})


def unused_teacher(run: Run, overrides: Overrides, is_other_data: bool) -> dict[str, Any]:
    """Empty if an evaluation of `run` is to use its teacher. Otherwise, overrides that make the teacher need no file.

    The section can't be removed until the config is parsed, since the advantage or the warm start may require it.
    """
    run.identity()
    saved = read_saved_config(run.config_path)
    if not (teacher := saved.get("teacher")):
        return {}
    is_declined = "teacher=null" in as_list(overrides)
    if not is_declined and any(key.partition(".")[0] == "teacher" for key in override_keys(overrides)):
        return {}
    if teacher["kl_coef"] and not (is_declined or is_other_data):
        moved = moved_paths(saved, run.folder)
        paths = (moved.get(f"teacher.{key}", teacher[key]) for key in ("name", "init_from"))
        if not (lost := next((path for path in paths if path and is_lost(path)), None)):
            return {}
        log.warning("The teacher, %s, is gone, so there is no teacher_kl.", lost)
    return {"teacher.name": None, "teacher.init_from": None, "teacher.hint": "unused"}


def refuse_past_warm_start(saved: Any, given: Any, step: int) -> None:
    """A warm start can change only where it is still to come."""
    if saved != given and step > min((each or {}).get("steps", 0) for each in (saved, given)):
        raise InputError(
            f"warm_start can't change in this way, since the run is already at step {step}. Start another from this "
            "one, with model.init_from."
        )
