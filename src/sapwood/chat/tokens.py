"""`TokenCodec`: a rendered chat to its tokens, and tokens back to text."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from sapwood.chat.control_tokens import PlainTokenizer, plain_tokenizer, unescaped
from sapwood.chat.image_parts import ImageTokens, blanked, expanded, filled
from sapwood.chat.renderer import shared_length
from sapwood.chat.token_limit import TokenLimit
from sapwood.core.errors import InputError
from sapwood.core.images import FIRST_IMAGE_ID, PLACE, Image
from sapwood.core.records import Call


class TokenCodec:
    def __init__(self, tokenizer: Any, image_tokenizer: Callable[[], ImageTokens]) -> None:
        self._tokenizer, self._image_tokenizer = tokenizer, image_tokenizer
        self.token_limit: TokenLimit | None = None
        """Set it to refuse far longer prompts before they are tokenized."""

    def encode_text(self, text: str) -> list[int]:
        """Tokenizes a raw text prompt, without the chat template."""
        self._check(text)
        return self._tokenizer.encode(text)

    def _check(self, text: str) -> None:
        if re.search("[\\ud800-\\udfff]", text):
            raise InputError("the prompt holds half of a character (a lone surrogate)")
        if self.token_limit:
            self.token_limit.check(text, self._tokenize)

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
        self._check(text := unescaped(rendered))
        plain = plain_tokenizer(self._tokenizer, self._controls) if text != rendered else None
        fresh = (plain or self._tokenizer).encode(rendered, add_special_tokens=not self._tokenizer.chat_template)
        whole = [*previous.prompt, *previous.sample.tokens] if previous else []
        may_have_images = images or PLACE in rendered or max(whole, default=0) >= FIRST_IMAGE_ID
        asked = len(previous.prompt) if previous else 0
        if not may_have_images or (blank := self._placeholder) is None:
            return self._splice(fresh, whole, asked, plain)
        seen = expanded(fresh, images, self._image_tokenizer())
        return filled(self._splice(blanked(seen, blank), blanked(whole, blank), asked, plain), blank, seen)

    def _splice(self, fresh: list[int], whole: list[int], asked: int, plain: PlainTokenizer | None) -> list[int]:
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
        start = len(self.decode(whole[:kept]))
        spliced = whole[:kept] + (self._rest(fresh, start, plain) if plain else self._tokenize(text[start:]))
        return spliced if self.decode(spliced) == text else fresh

    def _rest(self, tokens: list[int], start: int, plain: PlainTokenizer) -> list[int]:
        """The tokens for the text from character `start` on. Decoded, that no longer shows what is a control token."""
        controls = {self._added_tokens[control] for control in self._controls}
        places = [*(i for i, token in enumerate(tokens) if token in controls), len(tokens)]
        following = places[bisect_left(places, start, key=lambda place: len(self.decode(tokens[:place])))]
        return plain.encode_text(self.decode(tokens[:following])[start:]) + tokens[following:]

    @property
    def _controls(self) -> frozenset[str]:
        """The tokens that a chat's own text must not become."""
        return self._special_tokens

    @cached_property
    def _special_tokens(self) -> frozenset[str]:
        added = getattr(self._tokenizer, "added_tokens_decoder", {})
        return frozenset(token.content for token in added.values() if token.special)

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
