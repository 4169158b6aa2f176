"""Takes a trained model out of its run, in a form that needs no Sapwood."""

import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sapwood.config.choice import PolicyChoice
from sapwood.config.peft_adapter import read_peft_config
from sapwood.core.errors import InputError
from sapwood.runs.saved_model import SavedModel
from sapwood.system.files import require_writable, try_lock, writing

log = logging.getLogger(__name__)


def export(saved: SavedModel, out: Path, *, merge: bool, keep_dtype: bool = False) -> str:
    """Writes a PEFT adapter, a whole model or an action policy, atomically. Returns the Python that loads it."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists. Choose a new or empty folder.")
    if merge and saved.policy is not None:
        raise InputError(f"--merge is for a language model's adapter, and {saved.run.folder} holds an action policy")
    if keep_dtype and (saved.policy is not None or (saved.config.lora_rank and not merge)):
        raise InputError("--keep-dtype is for a whole language model. For one from an adapter, add --merge.")
    given, out = out, out.resolve()
    require_writable(out.parent)
    with writing(given), _scratch_folder(out) as folder:
        if saved.policy is not None:
            from sapwood.control.exporting import export_policy

            base = export_policy(PolicyChoice.parse(saved.policy), saved.checkpoint, folder)
            program = f"torch.export.load({str(given / 'policy.pt2')!r}).module()"
            loader = _adapter_loader(given, base) if base else program
        elif merge or saved.config.lora_rank == 0:
            loader = f"transformers.{_write_whole(saved, folder, keep_dtype)}.from_pretrained({str(given)!r})"
        else:
            _write_adapter(saved, folder)
            loader = _adapter_loader(given, saved.config.name) + _how_to_load_base(saved)
        folder.rename(out)
    return loader


@contextmanager
def _scratch_folder(out: Path) -> Iterator[Path]:
    """An empty hidden folder beside `out`. Its name is fixed, so that what a killed export left is removed."""
    scratch = out.with_name(f".{out.name}.partial")
    if (lock := try_lock(scratch / "lock")) is None:
        raise InputError(f"another export is writing {out}")
    try:
        with lock:
            shutil.rmtree(folder := scratch / "model", ignore_errors=True)
            folder.mkdir()
            yield folder
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_adapter(saved: SavedModel, folder: Path) -> None:
    """The base model is named as it is now, since its folder may have moved."""
    shutil.copyfile(saved.checkpoint / "adapter_model.safetensors", folder / "adapter_model.safetensors")
    config = json.loads((saved.checkpoint / "adapter_config.json").read_bytes())
    config["base_model_name_or_path"] = saved.config.name
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _adapter_loader(folder: Path, base: str) -> str:
    return f"peft.PeftModel.from_pretrained(base, {str(folder)!r}), where base is {base}"


def _how_to_load_base(saved: SavedModel) -> str:
    """On a multimodal model's text class, an adapter's keys would match nothing."""
    adapter = read_peft_config(saved.checkpoint)
    is_multimodal = any("language_model." in name for name in (*adapter.target_modules, *adapter.target_parameters))
    kind = ", as an AutoModelForImageTextToText" if is_multimodal else ", as an AutoModelForCausalLM"
    if any(re.search(r"\.(mixer|mamba)\.out_proj$", name) for name in adapter.target_modules):
        log.warning("This adapter is on Mamba's out_proj, which PEFT refuses. Export it with --merge.")
    bits = ', with BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")'
    return kind + (bits if saved.config.quantization else "")


def _write_whole(saved: SavedModel, folder: Path, keep_dtype: bool) -> str:
    """Returns the name of the class that loads it."""
    from sapwood.text.factories import load_model, new_client

    client = new_client(load_model(saved.base.model_copy(update={"device": "cpu"})), saved.config)
    client.load_state(saved.checkpoint)
    client.save_merged(folder, keep_dtype=keep_dtype)
    return "AutoModelForImageTextToText" if client.model.is_vision_language else "AutoModelForCausalLM"
