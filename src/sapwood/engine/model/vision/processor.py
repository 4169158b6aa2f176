"""Reads a multimodal checkpoint's processor, or only the chat template that is kept with it."""

import inspect
from contextlib import suppress
from typing import Any

import transformers
from transformers.utils import is_torchvision_available

from sapwood.system.hub import loading


def processor_template(name: str) -> str | dict[str, str] | None:
    """Needs none of the processor's dependencies. Some checkpoints give their tokenizer no template, or an old one."""
    with loading(name, "the chat template of") as source:
        return transformers.ProcessorMixin.get_processor_dict(source)[0].get("chat_template")


def load_image_processor(name: str, config: Any) -> Any:
    """The checkpoint's processor. If its part for video or audio can't be loaded, it comes without those."""
    with loading(name, "the image processor of") as source:
        with suppress(ImportError, OSError, ValueError):  # video needs torchvision. Any other fault is met again below
            whole = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
            if hasattr(whole, "image_processor"):
                return whole
        if type(config) not in transformers.PROCESSOR_MAPPING:
            raise ValueError(f"transformers has none for a {config.model_type} model")
        try:
            return _for_images_only(transformers.PROCESSOR_MAPPING[type(config)], source)
        except (ImportError, ValueError) as error:
            if "torchvision" in f"{error} {error.__cause__}".lower() and not is_torchvision_available():
                raise ImportError("it needs torchvision. Install the version that goes with your torch.") from error
            raise


def _for_images_only(kind: Any, source: str) -> Any:
    """Without torchvision, `AutoImageProcessor` gives the class that uses Pillow."""
    settings = kind.get_processor_dict(source)[0]
    arguments = {key: settings[key] for key in inspect.signature(kind.__init__).parameters if key in settings}
    arguments |= dict.fromkeys(kind.get_attributes())
    arguments["image_processor"] = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    arguments["tokenizer"] = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})(**arguments)
