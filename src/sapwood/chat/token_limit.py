"""`TokenLimit`: refuses a text that is far too long without tokenizing it whole, which takes 100 bytes a character."""

from collections.abc import Callable, Sized
from dataclasses import dataclass

from sapwood.core.errors import PromptTooLongError

CHUNK_CHARACTERS = 32_768
CUT_TOKENS = 256
"""How many tokens each cut is allowed to add. Cutting through a word or a special token adds only a few."""


@dataclass(frozen=True)
class TokenLimit:
    tokens: int
    source: str
    """What sets the limit, for the message."""

    def check(self, text: str, tokenize: Callable[[str], Sized]) -> None:
        """Counts tokens a chunk at a time, and stops at the limit. A text that passes still needs its exact count.

        Length alone proves nothing: one token may hold 128 spaces, and a tokenizer may drop any amount of text.
        """
        if len(text) <= max(2 * CHUNK_CHARACTERS, 4 * self.tokens):  # no dearer than an ordinary prompt at the limit
            return
        count = 0
        for start in range(0, len(text), CHUNK_CHARACTERS):
            count += len(tokenize(text[start : start + CHUNK_CHARACTERS])) - CUT_TOKENS
            if count > self.tokens:
                raise PromptTooLongError(
                    f"the prompt has {len(text):,} characters, which is over the limit of {self.tokens} tokens "
                    f"({self.source})"
                )
