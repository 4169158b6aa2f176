"""`TokenCodec`: a rendered chat to its tokens, and tokens back to text."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from sapwood.chat.image_parts import ImageTokens, blanked, expanded, filled
from sapwood.chat.renderer import shared_length
from sapwood.core.errors import InputError
from sapwood.core.images import FIRST_IMAGE_ID, PLACE, Image
from sapwood.core.records import Call


class TokenCodec:
    def __init__(self, tokenizer: Any, image_tokenizer: Callable[[], ImageTokens]) -> None:
        self._tokenizer, self._image_tokenizer = tokenizer, image_tokenizer

    def encode_text(self, text: str) -> list[int]:
        """Tokenizes a raw text prompt, without the chat template."""
        return self._tokenizer.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def piece(self, *tokens: int) -> str:
        """Decodes tokens as they read in mid-text. Decoded alone, a SentencePiece token loses its leading space."""
        return self.decode([*self._anchor, *tokens]).removeprefix(self.decode(self._anchor))

    def widths(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """How many characters each token adds to the text. A multi-token character counts for its last token."""
        widths, start = [], 0
        for end in range(1, len(tokens) + 1):
            text = self._cached_decode(tuple(tokens[start:end]), start == 0)
            is_whole = not text.endswith("\ufffd") or end - start == 4
            widths.append(len(text) if is_whole else 0)
            start = end if is_whole else start
        return tuple(widths)

    @cached_property
    def _cached_decode(self) -> Callable[[tuple[int, ...], bool], str]:
        """Decodes tokens at the start of a text or within it. Some tokenizers drop a text's leading space."""
        return lru_cache(2**16)(lambda tokens, is_first: self.decode(tokens) if is_first else self.piece(*tokens))

    def _prompt_tokens(self, rendered: str, images: Sequence[Image], previous: Call | None = None) -> list[int]:
        if re.search("[\\ud800-\\udfff]", rendered):
            raise InputError("the chat holds half of a character (a lone surrogate)")
        fresh = self._tokenizer.encode(rendered, add_special_tokens=not self._tokenizer.chat_template)
        whole = [*previous.prompt, *previous.sample.tokens] if previous else []
        may_have_images = images or PLACE in rendered or max(whole, default=0) >= FIRST_IMAGE_ID
        asked = len(previous.prompt) if previous else 0
        if not may_have_images or (blank := self._placeholder) is None:
            return self._splice(fresh, whole, asked)
        seen = expanded(fresh, images, self._image_tokenizer())
        return filled(self._splice(blanked(seen, blank), blanked(whole, blank), asked), blank, seen)

    def _splice(self, fresh: list[int], whole: list[int], asked: int) -> list[int]:
        """A prompt that extends an earlier call (`whole`: `asked` tokens of prompt, and its reply) reuses its ids,
        even if the tokenizer would have split the reply another way.
        The KV cache and prefix tree then share earlier turns.
        """
        if not whole:
            return fresh
        text = self.decode(fresh)

        def differs(count: int) -> bool:
            return not text.startswith(self.decode(whole[:count]).rstrip("\ufffd"))

        # The template may close a turn with another token than the model did, or trim a part of the reply.
        kept = next((count for count in (len(whole), len(whole) - 1) if not differs(count)), None)
        if kept is None:
            kept = bisect_left(range(len(whole)), True, lo=asked + 1, key=differs) - 1
            if kept <= max(asked, shared_length(fresh, whole)):
                return fresh
        spliced = whole[:kept] + self._tokenize(text[len(self.decode(whole[:kept])) :])
        return spliced if self.decode(spliced) == text else fresh

    @cached_property
    def _placeholder(self) -> int | None:
        """Asking loads the model's image processor, which a chat of text alone must not need."""
        with suppress(InputError):
            return self._image_tokenizer().placeholder
        return None

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        return self._tokenizer.get_added_vocab()

    @cached_property
    def _anchor(self) -> list[int]:
        return self._tokenize("a")

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
