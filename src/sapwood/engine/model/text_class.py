"""Parameter names in a multimodal model's text-only class, such as `Qwen3_5ForCausalLM`.

`AutoModelForCausalLM` loads that class, so many adapters from elsewhere use its names, as do those of older runs.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import transformers

from sapwood.engine.model.pretrained import text_decoder


@dataclass(frozen=True)
class TextClass:
    prefixes: Mapping[str, str]
    """The decoder's and the head's names in the whole model, to theirs in the text class. Empty if there is none."""

    @classmethod
    def of(cls, module: Any) -> "TextClass":
        if transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(module.config), type(module)) is type(module):
            return cls({})
        return cls.under("", module)

    @classmethod
    def under(cls, parent: str, module: Any) -> "TextClass":
        """The names that the text model would have as a causal LM at the path `parent`."""
        parts = {text_decoder(module): f"{parent}model.", module.get_output_embeddings(): f"{parent}lm_head."}
        return cls({f"{name}.": parts[part] for name, part in module.named_modules() if part in parts})

    def has(self, name: str) -> bool:
        """False for the parameters of a tower that the text class leaves out."""
        return not self.prefixes or name.startswith(tuple(self.prefixes))

    def is_source_of(self, names: Iterable[str]) -> bool:
        """Whether these names are the text class's, and differ from the whole model's."""
        own = tuple(whole for whole, text in self.prefixes.items() if whole != text)
        names = list(names)
        return not any(x.startswith(own) for x in names) and any(self.whole_name(x) != x for x in names)

    def text_name(self, name: str) -> str:
        return _swap_prefix(name, self.prefixes.items())

    def whole_name(self, name: str) -> str:
        return _swap_prefix(name, ((text, whole) for whole, text in self.prefixes.items()))


def _swap_prefix(name: str, swaps: Iterable[tuple[str, str]]) -> str:
    """`name` may be a parameter's or a module's."""
    return next(((new + f"{name}."[len(old) :])[:-1] for old, new in swaps if f"{name}.".startswith(old)), name)
