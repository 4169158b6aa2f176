"""`Vocabulary`: a model's tokenizer, context length and EOS ids. It is all that sampling needs besides the weights."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from sapwood.core.errors import InputError
from sapwood.core.images import FIRST_IMAGE_ID, Image, ImageToken
from sapwood.core.records import Ints
from sapwood.core.token_set import TokenSet
from sapwood.engine.model.grammars import Grammars
from sapwood.engine.model.pretrained import has_text_class, is_vision_language
from sapwood.engine.model.vision.image_tokenizer import ImageTokenizer
from sapwood.engine.model.vision.processor import processor_template
from sapwood.system.hub import loading


class Vocabulary:
    no_vision_reason = "a remote engine is sent only text"

    def __init__(
        self, name: str, tokenizer: Any, config: Any, generation: Any, vocab_size: int, max_seq_length: int | None
    ) -> None:
        self.name, self.tokenizer, self.config, self.vocab_size = name, tokenizer, config, vocab_size
        self.context: int = min(_context(config.get_text_config()), max_seq_length or 2**31)
        # A model that is also used for text alone has its tokenizer's template kept up to date.
        if is_vision_language(config) and not (has_text_class(config) and tokenizer.chat_template):
            tokenizer.chat_template = processor_template(name) or tokenizer.chat_template
        listed = (getattr(source, "eos_token_id", None) for source in (tokenizer, generation, config.get_text_config()))
        self.eos_ids = tuple(dict.fromkeys(int(id) for ids in listed if ids is not None for id in np.atleast_1d(ids)))
        known = max(tokenizer.get_vocab().values()) + 1
        self.known_tokens = TokenSet.of(np.arange(known)) if known < vocab_size else None
        """The ids that may be sampled, where the LM head is padded with rows that the tokenizer has no token for."""
        self.grammars = Grammars(tokenizer, vocab_size, self.eos_ids)

    def image_tokens(self, image: Image) -> list[int]:
        """An image's prompt tokens. Keep them in a list or a tuple: an array would drop the image that they carry."""
        return self.image_tokenizer().tokens(image)

    def image_tokenizer(self, size: int | None = None) -> ImageTokenizer:
        """The image tokenizer at resolution `size`, or by default at the model's `image_size`."""
        raise self._refusal(self.no_vision_reason)

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{self.name} can't be given images: {reason}")

    def prompt_array(self, tokens: Sequence[int], what: str) -> tuple[Ints, dict[int, ImageToken]]:
        """Validates prompt tokens that may include image tokens. Returns the ids, and the image tokens by id."""
        return self.token_array(tokens, what), {}

    def token_array(self, tokens: Sequence[int] | Ints, what: str) -> Ints:
        """Validates token ids on entry, since one bad id would fail the whole batch that it joins."""
        ids = np.asarray(tokens)
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise InputError(f"{what} must be a list of token ids")
        if len(outside := ids[(ids < 0) | (ids >= self.vocab_size)]):
            if outside[0] >= FIRST_IMAGE_ID:
                raise InputError(f"{what} has an image token. Pass those only in a prompt, as a list, unconverted.")
            raise InputError(f"{what} has the token id {outside[0]}, and the vocabulary has {self.vocab_size} tokens")
        return ids.astype(np.int64)


def load_vocabulary(name: str, max_seq_length: int | None) -> Vocabulary:
    with loading(name) as source:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    generation = None
    with suppress(OSError):
        generation = GenerationConfig.from_pretrained(source)
    return Vocabulary(name, tokenizer, config, generation, config.get_text_config().vocab_size, max_seq_length)


def _context(config: Any) -> int:
    """The context length. LongRoPE is capped at its original length: one longer row would re-encode the whole batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 2**31
