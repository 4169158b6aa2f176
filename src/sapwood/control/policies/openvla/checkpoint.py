"""`Checkpoint`: a published OpenVLA folder, checked from its settings and its weights' headers. No code of it runs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from sapwood.control.notices import say_once
from sapwood.control.policies.openvla.files import ModelFiles
from sapwood.control.policies.openvla.towers import TOWERS, ImageEncoder
from sapwood.core.errors import InputError

Module = TypeVar("Module", bound=nn.Module)
LANGUAGE_MODEL = "language_model."
BACKBONE = "dinosiglip-vit-so-224px"
_SIDE_MODULES = {
    "action_head": "an L1 or diffusion action head, which gives no action probabilities for RL to train",
    "noisy_action_projector": "a diffusion action head, which gives no action probabilities for RL to train",
    "proprio_projector": "a projector of the robot's state, which this policy doesn't run",
    "vision_backbone": "FiLM in its image encoder, which this policy doesn't run",
}
"""OpenVLA-OFT saves each of these beside the model, as `NAME--STEP_checkpoint.pt`."""
_FLOATS = ("BF16", "F16", "F32")


class Checkpoint:
    def __init__(self, name: str) -> None:
        self.name, self.files = name, ModelFiles(name)
        self._refuse_side_modules()
        with self._reading("config.json") as config:
            self._read_config(config)
        with self._reading("preprocessor_config.json") as processor:
            self._read_processor(processor)
        self.files.path("tokenizer.json")
        self.is_float32 = self._check_weights()
        if "lora_adapter" in self.files.names:
            say_once(logging.INFO, f"The lora_adapter folder of {name} is not read. Its weights are taken as merged.")

    def _refuse_side_modules(self) -> None:
        for module, what in _SIDE_MODULES.items():
            if file := next((x for x in self.files.names if x.startswith(f"{module}--")), None):
                raise InputError(
                    f"{self.name} is an OpenVLA-OFT checkpoint with {what} ({file}). Use one that was trained on "
                    "action tokens from one camera, such as those of SimpleVLA-RL and RLinf."
                )

    @contextmanager
    def _reading(self, file: str) -> Iterator[dict[str, Any]]:
        fields = self.files.json(file)
        try:
            yield fields
        except InputError:
            raise
        except Exception as error:  # transformers raises its own types for a bad field
            raise InputError(f"{file} of {self.name} is not OpenVLA's: {error!r}") from error

    def _require(self, fields: dict[str, Any], key: str, wanted: object) -> None:
        if fields.get(key) != wanted:
            raise InputError(f"{self.name} has {key} {fields.get(key)!r}, and the openvla policy needs {wanted!r}")

    def _read_config(self, config: dict[str, Any]) -> None:
        self._require(config, "model_type", "openvla")
        self._require(config, "vision_backbone_id", BACKBONE)
        self._require({"timm_model_ids": list(TOWERS)} | config, "timm_model_ids", list(TOWERS))
        self._require({"model_type": "llama"} | config["text_config"], "model_type", "llama")
        self.text_config = LlamaConfig(**config["text_config"])
        (self.image_size,) = set(config.get("image_sizes", [224]))
        resized = zip(TOWERS.values(), config.get("timm_model_args", [{}, {}]), strict=True)  # for small test models
        self._towers = [replace(shape, **sizes) for shape, sizes in resized]
        end = self.text_config.vocab_size - config.get("pad_to_multiple_of", 64)
        self.action_tokens = range(end - 1, end - 1 - config.get("n_action_bins", 256), -1)
        """From the lowest bin to the highest."""
        self.norm_stats: dict[str, Any] = config.get("norm_stats") or {}

    def _read_processor(self, processor: dict[str, Any]) -> None:
        self._require(processor, "image_resize_strategy", "resize-naive")
        self._require(processor, "interpolations", ["bicubic"] * 2)
        self._require(processor, "input_sizes", [[3, self.image_size, self.image_size]] * 2)
        # Upstream uses the saved `tvf_` values where there are any. Its converter rounds those to bf16.
        listed = ({"mean": mean, "std": std} for mean, std in zip(processor["means"], processor["stds"], strict=True))
        towers = list(processor.get("tvf_normalize_params") or listed)
        self.means, self.stds = (torch.tensor([x[key] for x in towers]).view(2, 3) for key in ("mean", "std"))

    def _check_weights(self) -> bool:
        """Returns whether any are stored in fp32."""
        stored, wanted = self.files.headers(), self.shapes()
        if critic := [name for name in stored if name.startswith("value_head.")]:
            say_once(logging.INFO, f"The value head of {self.name} is not read. A critic here starts from zero.")
        for name in sorted((stored.keys() | wanted.keys()) - {*critic}):
            if name not in stored:
                raise InputError(f"{self.name} is not a whole OpenVLA: it has no weights for {name}")
            if name not in wanted:
                raise InputError(f"{self.name} has weights that OpenVLA has no place for, such as {name}")
            if stored[name].shape != wanted[name] or stored[name].dtype not in _FLOATS:
                raise InputError(
                    f"{self.name} doesn't fit its config.json: {name} is {stored[name].dtype} of shape "
                    f"{list(stored[name].shape)}, and should be floats of shape {list(wanted[name])}"
                )
        return any(stored[name].dtype == "F32" for name in wanted)

    @property
    def has_oft_code(self) -> bool | None:
        """Whether the model code saved with it is OpenVLA-OFT's. The weights and the config don't tell."""
        if (file := "modeling_prismatic.py") not in self.files.names:
            return None
        return b"NUM_ACTIONS_CHUNK" in self.files.path(file).read_bytes()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the parameters that its config calls for."""
        language = self.empty_language_model(torch.bfloat16).state_dict(prefix=LANGUAGE_MODEL)
        return {name: tuple(x.shape) for name, x in (self.empty_encoder().state_dict() | language).items()}

    def empty_encoder(self) -> ImageEncoder:
        with torch.device("meta"):
            return ImageEncoder(self._towers[0], self._towers[1], self.image_size, self.text_config.hidden_size)

    def empty_language_model(self, dtype: torch.dtype) -> Any:
        with torch.device("meta"):  # with its own config, on which a back end sets its attention
            return AutoModelForCausalLM.from_config(LlamaConfig(**self.text_config.to_dict()), dtype=dtype)

    def encoder(self, device: torch.device, dtype: torch.dtype) -> ImageEncoder:
        return self._filled(self.empty_encoder(), ("vision_backbone.", "projector."), device, dtype)

    def language_model(self, device: torch.device, dtype: torch.dtype) -> Any:
        module = self.empty_language_model(dtype)
        if device.type == "meta":
            return module.eval().requires_grad_(False)
        module.model.rotary_emb = type(module.model.rotary_emb)(module.config).to(device)  # its table is in no file
        return self._filled(module, (LANGUAGE_MODEL,), device, dtype)

    def _filled(self, module: Module, prefixes: tuple[str, ...], device: torch.device, dtype: torch.dtype) -> Module:
        stored = ((name.removeprefix(LANGUAGE_MODEL), x) for name, x in self.files.tensors(prefixes))
        try:
            module.load_state_dict({name: x.to(device, dtype) for name, x in stored}, assign=True)
            return module.eval().requires_grad_(False)
        except torch.OutOfMemoryError:
            pass  # raised outside the handler, whose traceback would keep what was moved on the device
        raise InputError(f"the weights of {self.name} take more memory than {device} has free")

    def tokenizer(self) -> Any:
        """From tokenizer.json as it stands. transformers 5's class for Llama would rebuild its handling of spaces."""
        path = self.files.path("tokenizer.json")
        try:
            return PreTrainedTokenizerFast(tokenizer_file=str(path), split_special_tokens=True)
        except Exception as error:  # tokenizers raises a bare Exception
            raise InputError(f"can't read tokenizer.json of {self.name}: {error}") from None
