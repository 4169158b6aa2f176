"""Takes a trained model out of its run, in a form that needs no Sapwood, with its prompts and a model card."""

import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sapwood.commands.exported_model import ExportedModel, TrainedModel
from sapwood.commands.gguf import require_gguf, write_gguf, write_modelfile
from sapwood.commands.model_card import CARD_FILE, Contents, Loader, model_card
from sapwood.config.choice import PolicyChoice
from sapwood.config.peft_adapter import read_peft_config
from sapwood.core.errors import InputError
from sapwood.runs.export_record import ExportRecord
from sapwood.runs.saved_model import SavedModel
from sapwood.system.files import require_writable, try_lock, writing

log = logging.getLogger(__name__)


def export(saved: TrainedModel, out: Path, *, merge: bool, keep_dtype: bool = False, gguf: bool = False) -> str:
    """Writes a PEFT adapter, a whole model, a GGUF or an action policy, atomically. Returns how to load it."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists. Choose a new or empty folder.")
    _refuse_idle_flags(saved, merge, keep_dtype, gguf)
    if gguf:
        require_gguf(saved.base.name)
    record = ExportRecord.of(saved) if isinstance(saved, SavedModel) else saved.record
    given, out = out, out.resolve()
    require_writable(out.parent)
    with writing(given), _scratch_folder(out) as folder:
        loader = _write_weights(saved, folder, merge, keep_dtype, gguf)
        if record:
            record.write(folder)
            contents = Contents(out.name, loader, gguf, (folder / "Modelfile").exists(), keep_dtype)
            (folder / CARD_FILE).write_text(model_card(record, contents), "utf-8")
        folder.rename(out)
    loaders = [loader.in_short(given)] if loader else []
    return ", or ".join(loaders + [f"llama.cpp or Ollama, from {given / 'model.gguf'} and its Modelfile"] * gguf)


def _refuse_idle_flags(saved: TrainedModel, merge: bool, keep_dtype: bool, gguf: bool) -> None:
    is_adapter = bool(saved.config.lora_rank)
    if isinstance(saved, SavedModel) and saved.policy is not None:
        for flag, is_given in (("--merge", merge), ("--keep-dtype", keep_dtype), ("--gguf", gguf)):
            if is_given:
                raise InputError(f"{flag} is for a language model, and {saved.run.folder} holds an action policy")
    elif isinstance(saved, ExportedModel) and not is_adapter and (merge or keep_dtype or not gguf):
        raise InputError(f"{saved.checkpoint} is already a whole model. Only --gguf, alone, makes something new of it.")
    elif isinstance(saved, ExportedModel) and not (merge or gguf):
        raise InputError(f"{saved.checkpoint} is already an adapter. Add --merge or --gguf.")
    elif keep_dtype and is_adapter and not (merge or gguf):
        raise InputError("--keep-dtype is for a whole language model. For one from an adapter, add --merge.")


def _write_weights(saved: TrainedModel, folder: Path, merge: bool, keep_dtype: bool, gguf: bool) -> Loader | None:
    """Returns None if it wrote nothing that Python loads."""
    if isinstance(saved, SavedModel) and saved.policy is not None:
        from sapwood.control.exporting import export_policy

        exported = export_policy(PolicyChoice.parse(saved.policy), saved.checkpoint, folder)
        return Loader(base=exported.adapter_of) if exported and exported.adapter_of else Loader(published=exported)
    if saved.config.lora_rank and not (merge or gguf):
        _write_adapter(saved, folder)
        return Loader(_base_class(saved), saved.config.name, is_four_bit=bool(saved.config.quantization))
    if isinstance(saved, ExportedModel) and not saved.config.lora_rank:
        whole, kind = saved.checkpoint, None
    else:
        whole = folder if merge or not gguf else folder.with_name("merged")
        kind = _write_whole(saved, whole, keep_dtype)
    if gguf:
        write_gguf(whole, folder, saved.prompting)
    else:
        write_modelfile(folder, saved.prompting)
    return Loader(kind) if whole == folder else None


@contextmanager
def _scratch_folder(out: Path) -> Iterator[Path]:
    """An empty hidden folder beside `out`. Its name is fixed, so that what a killed export left is removed."""
    scratch = out.with_name(f".{out.name}.partial")
    if (lock := try_lock(scratch / "lock")) is None:
        raise InputError(f"another export is writing {out}")
    try:
        with lock:
            for left in filter(Path.is_dir, scratch.iterdir()):
                shutil.rmtree(left, ignore_errors=True)
            (folder := scratch / "model").mkdir()
            yield folder
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_adapter(saved: TrainedModel, folder: Path) -> None:
    """The base model is named as it is now, since its folder may have moved."""
    shutil.copyfile(saved.checkpoint / "adapter_model.safetensors", folder / "adapter_model.safetensors")
    config = json.loads((saved.checkpoint / "adapter_config.json").read_bytes())
    config["base_model_name_or_path"] = saved.config.name
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _base_class(saved: TrainedModel) -> str:
    """On a multimodal model's text class, an adapter's keys would match nothing."""
    adapter = read_peft_config(saved.checkpoint)
    is_multimodal = any("language_model." in name for name in (*adapter.target_modules, *adapter.target_parameters))
    if any(re.search(r"\.(mixer|mamba)\.out_proj$", name) for name in adapter.target_modules):
        log.warning("This adapter is on Mamba's out_proj, which PEFT refuses. Export it with --merge.")
    return "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"


def _write_whole(saved: TrainedModel, folder: Path, keep_dtype: bool) -> str:
    """Returns the name of the class that loads it."""
    import torch

    from sapwood.engine.model.merging import write_merged
    from sapwood.engine.model.pretrained import auto_class
    from sapwood.engine.model.stored_model import NotSliceableError, StoredModel
    from sapwood.engine.trainer.saved_weights import open_full_weights
    from sapwood.text.factories import load_model

    if not saved.config.lora_rank:
        with suppress(NotSliceableError):  # then it is loaded whole, as for an adapter
            stored = StoredModel(name := saved.base.name, torch.float32)
            write_merged(name, None, open_full_weights(saved.checkpoint, stored, name), folder, keep_dtype)
            return auto_class(stored.module.config).__name__
    client = saved.client(load_model(saved.base.model_copy(update={"device": "cpu"})))
    client.save_merged(folder, keep_dtype=keep_dtype)
    return "AutoModelForImageTextToText" if client.model.is_vision_language else "AutoModelForCausalLM"
