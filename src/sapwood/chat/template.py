"""Messages to prompt tokens, through the model's chat template or a plain layout if it has none."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

from sapwood.chat.formats import END_THINK, FALLBACK, THINK, CallFormat, ReplyReader, learn_call_format
from sapwood.chat.history import for_fallback, for_own_template
from sapwood.chat.image_parts import ImageTokens, as_parts, blanked, expanded, filled, images_of
from sapwood.chat.turn import ToolCall, ToolSpec, Turn
from sapwood.chat.turn_grammar import turn_grammar
from sapwood.core.errors import InputError
from sapwood.core.images import PLACE, Image
from sapwood.core.records import Call, Message, SamplingParams


@dataclass(frozen=True)
class Prompt:
    """A turn that is ready to be sampled."""

    messages: tuple[Message, ...]
    tokens: Sequence[int]
    reader: ReplyReader = field(default_factory=ReplyReader)
    grammar: str | None = None
    frame_tokens: int = 0
    """The length of the fixed text around a required call's arguments, which a cap on tokens doesn't count."""
    is_chat: bool = True
    choices: Sequence[str] | None = None

    def constrain(self, params: SamplingParams) -> SamplingParams:
        if self.choices is not None:  # no choice is truncated: a token holds at least one byte, then the EOS
            longest = max((len(choice.encode()) for choice in self.choices), default=0)
            return replace(params, choices=self.choices, max_tokens=longest + 1, stop=None)
        if self.grammar is None:
            return params
        # Stop strings are dropped, since one could cut the JSON short.
        return replace(params, grammar=self.grammar, max_tokens=params.max_tokens + self.frame_tokens, stop=None)


def _no_images() -> ImageTokens:
    raise InputError("this model can't be given images here")


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, eos_ids: Sequence[int] = (), image_tokenizer: Callable[[], ImageTokens] = _no_images
    ) -> None:
        """`image_tokenizer` is called when a chat has images, and raises if the model takes none."""
        self._tokenizer, self._image_tokenizer = tokenizer, image_tokenizer
        self.eos_ids = eos_ids

    def prepare(self, turn: Turn, previous: Call | None = None) -> Prompt:
        """Builds the prompt. A constrained turn has thinking off, leaving all of a small `max_tokens` to the answer."""
        if images := images_of(turn.messages):
            self._image_tokenizer()
        calls, chat = self._native_call_format or FALLBACK, list(map(self._normalize_reply, turn.messages))
        grammar = turn_grammar(turn, calls, self._added_tokens)
        if self._native_call_format:
            messages, tools = for_own_template(chat), turn.tools
        else:
            messages, tools = for_fallback(chat, turn.tools, self._has_system_role), ()
        thinking = False if grammar or turn.choices else turn.thinking
        text = self._render(messages, tools, thinking=thinking)
        is_thinking = text.rstrip().endswith(THINK)
        if is_thinking and thinking is False:  # the template has no switch for it
            text, is_thinking = f"{text}\n{END_THINK}\n\n", False
        reader = ReplyReader(True, is_thinking, calls if turn.tools else None, 1 if turn.parallel is False else None)
        frames = (self._tokenize(calls.write([ToolCall(tool.name, "")])) for tool in turn.tools if turn.required)
        frame_tokens = max((len(frame) + 1 for frame in frames), default=0)
        choices = turn.choices and [self.gap + choice.removeprefix(self.gap) for choice in turn.choices]
        tokens = self._prompt_tokens(text, images, previous)
        return Prompt(tuple(turn.messages), tokens, reader, grammar, frame_tokens, choices=choices)

    def _normalize_reply(self, message: Message) -> Message:
        """Strips from a reply the leading `gap`, which the template adds, and `<image>` markers with no image."""
        if message["role"] != "assistant" or not isinstance(text := message.get("content"), str):
            return message
        text = text if self._placeholder is None or message.get("images") else text.replace(PLACE, "")
        return {**message, "content": text.removeprefix(self.gap)}

    @cached_property
    def gap(self) -> str:
        """The leading space that some templates expect the reply to supply, as after SmolVLM's `Assistant:`."""
        if not self._tokenizer.chat_template or self.piece(*self._anchor) != "a":  # such a tokenizer adds its own
            return ""
        with suppress(InputError):
            asked = [{"role": "user", "content": "?"}]
            whole = self._render([*asked, {"role": "assistant", "content": "probe"}])
            return " " * whole.startswith(f"{self._render(asked)} probe")
        return ""

    @cached_property
    def _placeholder(self) -> int | None:
        with suppress(InputError):
            return self._image_tokenizer().placeholder
        return None

    def encode(self, messages: Sequence[Message], previous: Call | None = None) -> Sequence[int]:
        """The prompt for the assistant's next turn."""
        return self.prepare(Turn(messages), previous).tokens

    def encode_text(self, text: str) -> list[int]:
        """Tokenizes a raw text prompt, without the chat template."""
        return self._tokenizer.encode(text)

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

    def _prompt_tokens(self, rendered: str, images: Sequence[Image], previous: Call | None) -> list[int]:
        if re.search("[\\ud800-\\udfff]", rendered):
            raise InputError("the chat holds half of a character (a lone surrogate)")
        fresh = self._tokenizer.encode(rendered, add_special_tokens=not self._tokenizer.chat_template)
        whole = [*previous.prompt, *previous.sample.tokens] if previous else []
        if (blank := self._placeholder) is None:
            return self._splice(fresh, whole)
        seen = expanded(fresh, images, self._image_tokenizer())
        return filled(self._splice(blanked(seen, blank), blanked(whole, blank)), blank, seen)

    def _splice(self, fresh: list[int], whole: list[int]) -> list[int]:
        """A prompt that extends an earlier call (`whole`: its prompt and reply) reuses that call's ids, even if the
        tokenizer would have split the reply another way. The KV cache and prefix tree then share earlier turns.
        """
        if whole:
            text = self.decode(fresh)
            for earlier in (whole, whole[:-1]):  # the template may close a turn with another token than the model did
                if text.startswith(head := self.decode(earlier)):
                    spliced = earlier + self._tokenize(text[len(head) :])
                    if self.decode(spliced) == text:
                        return spliced
        return fresh

    def encode_reply(self, messages: Sequence[Message], text: str) -> list[int]:
        """The tokens that the model would have to sample to reply `text` and stop, with its template's own EOS."""
        if not self._tokenizer.chat_template:
            return [*self._tokenize(f" {text}"), *self.eos_ids[:1]]
        marker = "a reply that no template rewrites"
        tail = self._render([*messages, {"role": "assistant", "content": marker}]).rpartition(marker)[2]
        closers = [token for token in self._tokenize(tail) if token in self.eos_ids]
        return [*self._tokenize(self.gap + text.removeprefix(self.gap)), *(closers or self.eos_ids)[:1]]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def piece(self, *tokens: int) -> str:
        """Decodes tokens as they read in mid-text. Decoded alone, a SentencePiece token loses its leading space."""
        return self.decode([*self._anchor, *tokens]).removeprefix(self.decode(self._anchor))

    @cached_property
    def _anchor(self) -> list[int]:
        return self._tokenize("a")

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec] = (),
        *,
        thinking: bool | None = None,
        opens_turn: bool = True,
    ) -> str:
        if not self._tokenizer.chat_template:
            if images_of(messages):
                raise InputError("a chat with images needs a model that has a chat template")
            return "".join(f"{m['role'].capitalize()}: {m['content']}\n" for m in messages) + "Assistant:"
        given = [dict(as_parts(m) if m.get("images") or self._needs_content_parts else m) for m in messages]
        try:
            return self._tokenizer.apply_chat_template(
                given,
                tools=[{"type": "function", "function": tool.function} for tool in tools] or None,
                tokenize=False,
                add_generation_prompt=opens_turn,
                **{} if thinking is None else {"enable_thinking": thinking},
            )
        except Exception as error:  # a template is a small program that comes with the model
            raise InputError(f"the model's chat template refused the messages: {error}") from error

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Some vision-language models' templates silently drop text that comes as a plain string."""
        with suppress(Exception):
            chat = [{"role": "user", "content": "probe"}]
            return "probe" not in self._tokenizer.apply_chat_template(chat, tokenize=False)
        return False

    @cached_property
    def _native_call_format(self) -> CallFormat | None:
        return learn_call_format(partial(self._render, thinking=False, opens_turn=False))

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        return self._tokenizer.get_added_vocab()

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            return "probe" in self._render([{"role": "system", "content": "probe"}, {"role": "user", "content": "?"}])
        except InputError:
            return False
