"""`ChatTemplate`: a turn to the prompt that asks for it, or to the tokens that teach it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from sapwood.chat.dialect import Dialect
from sapwood.chat.grammar.turn_grammar import turn_grammar
from sapwood.chat.image_parts import ImageTokens, images_of
from sapwood.chat.layout import Layout, warn_once
from sapwood.chat.prompt import Prompt
from sapwood.chat.reader import ReplyReader
from sapwood.chat.renderer import QUESTION, THINKING_SWITCH, Renderer, shared_length
from sapwood.chat.tokens import TokenCodec
from sapwood.chat.turn import ToolSpec, Turn
from sapwood.config.sections import ChatConfig
from sapwood.core.completion import Completion, Thought
from sapwood.core.errors import InputError
from sapwood.core.images import PLACE
from sapwood.core.records import Call, Message


def _no_images() -> ImageTokens:
    raise InputError("this model can't be given images here")


class ChatTemplate(TokenCodec):
    def __init__(
        self,
        tokenizer: Any,
        eos_ids: Sequence[int] = (),
        image_tokenizer: Callable[[], ImageTokens] = _no_images,
        config: ChatConfig | None = None,
        thinking_budget: int | None = None,
    ) -> None:
        """`image_tokenizer` is called when a chat has images, and raises if the model takes none."""
        super().__init__(tokenizer, image_tokenizer)
        self.config, self.thinking_budget = config or ChatConfig(), thinking_budget
        self._own_eos_ids, self._renderer = eos_ids, Renderer(tokenizer, switches_effort=self.config.version > 1)
        self.refuse_unread(self.config.template_options, "chat.template_options")
        if unknown := [token for token in self.config.allowed_special if token not in self._added_tokens]:
            raise InputError(f"chat.allowed_special: the tokenizer has no special token {unknown[0]}")

    @cached_property
    def _layout(self) -> Layout:
        eos = [text for text, token in self._added_tokens.items() if token in self._own_eos_ids]
        return Layout(self._renderer, self._added_tokens, self._special_tokens, eos, self.config)

    @property
    def _controls(self) -> frozenset[str]:
        return self._layout.controls

    @property
    def dialect(self) -> Dialect:
        return self._layout.dialect

    @cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """The model's EOS ids, and the tokens that its template ends a turn with."""
        ends = (self._added_tokens[end] for end in (*self.dialect.reply_ends, self.dialect.call_end) if end)
        return tuple(dict.fromkeys([*self._own_eos_ids, *ends]))

    def refuse_unread(self, options: Mapping[str, Any], source: str) -> None:
        for name in self._renderer.unread(options):
            raise InputError(f"{source}: {name} would be ignored, because the model's chat template has no such option")

    def turn(self, messages: Sequence[Message]) -> Turn:
        """The assistant's next turn, or the rest of the one whose text ends the chat."""
        is_started = len(messages) > 1 and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        return Turn(messages, continues=is_started and self.config.version > 1)

    def encode(self, messages: Sequence[Message], previous: Call | None = None) -> Sequence[int]:
        """The prompt for the assistant's next turn."""
        return self.prepare(Turn(messages), previous).tokens

    def prepare(self, turn: Turn, previous: Call | None = None) -> Prompt:
        """Builds the prompt. A constrained turn thinks only if asked to, or its thought could take all its tokens."""
        marks, calls, chat = self.dialect.thinking, self.dialect.calls, self._without_stray_marks(turn.messages)
        grammar = turn_grammar(turn, calls, self._added_tokens, marks.answer_head if turn.tools else "")
        budget = self.thinking_budget if turn.thinking_budget is None else turn.thinking_budget
        has_pattern = turn.pattern is not None and not self._spells_thought(turn.pattern)
        is_constrained = bool(turn.required or turn.schema or turn.choices or has_pattern)
        keeps_prompt = has_pattern and self.config.version == 1
        options = self._options(turn, budget is not None, is_constrained and not keeps_prompt)
        head = "" if turn.tools else marks.answer_head
        if turn.continues:
            text, opened = self._layout.continuing(chat, turn.tools, options)
        else:
            text = self._with_thinking_set(
                self._layout.asking(chat, turn.tools, options), turn, options, is_constrained
            )
            opened = "" if keeps_prompt else marks.opened_by(text)

        thought = None
        if (is_constrained and opened) or (budget is not None and not is_constrained and turn.pattern is None):
            thought = Thought("" if opened else marks.open, marks.trail, marks.close, marks.gap + head, budget)
        frames = (self._tokenize(calls.open + tool.name + calls.middle + calls.close) for tool in turn.tools)
        frame_tokens = max((len(frame) + 1 for frame in frames), default=0) if turn.required else 0
        gap = "" if turn.continues else self.gap
        return Prompt(
            tuple(turn.messages),
            self._prompt_tokens(text, images_of(chat), previous),
            ReplyReader(
                marks, opened, calls if turn.tools else None, turn.tools, 1 if turn.parallel is False else None
            ),
            grammar,
            frame_tokens,
            choices=[gap + choice.removeprefix(gap) for choice in turn.choices] if turn.choices else None,
            thought=thought,
            end_token=None if self.config.version == 1 else self._end_token(turn.required),
            stop_ids=tuple(token for token in self.eos_ids if token not in self._own_eos_ids),
            closing_tokens=len(self._tokenize(thought.closing)) if thought else 0,
        )

    def _options(self, turn: Turn, has_budget: bool, is_constrained: bool) -> dict[str, Any]:
        """Unless an option decides, a budget switches thinking on, and otherwise a constraint switches it off."""
        for name in self._renderer.unread(turn.options):
            warn_once(f"The model's chat template has no option {name!r:.60}, so that changes nothing.")
        options = {**self.config.template_options, **turn.options}
        if has_budget or is_constrained:
            options.setdefault(THINKING_SWITCH, bool(options.get("thinking", has_budget)))
        return options

    def _spells_thought(self, pattern: str) -> bool:
        """Whether a regex has the tag that closes a thought, and so is meant for the thought too."""
        if (close := self.dialect.thinking.close) not in pattern.replace("\\", ""):
            return False
        if close in self._added_tokens:
            warn_once(
                f"A regex can't match the token {close}, so the model would have to spell it out. Switch thinking on, "
                "and write the regex for the answer alone."
            )
        return True

    def _with_thinking_set(self, text: str, turn: Turn, options: Mapping[str, Any], is_constrained: bool) -> str:
        """Closes or opens the reply's thought, where the template leaves that undone."""
        marks = self.dialect.thinking
        if options.get(THINKING_SWITCH) is not False:
            is_undecided = not text.rstrip().endswith((marks.open, marks.close))
            opens = is_constrained and self.dialect.has_thinking and is_undecided
            return text + marks.open + marks.lead if opens else text
        if marks.opened_by(text):
            return text + marks.closing
        if marks.answer_head and turn.tools and not is_constrained:  # the model chooses between a call and an answer
            return text + marks.write("")
        if self.dialect.has_thinking and not (is_constrained or marks.answer_head or self._renderer.has_switch):
            warn_once("enable_thinking is false, but the chat template has no switch, so the model may still think.")
        return text if turn.tools else text + marks.answer_head

    def demonstration(
        self,
        messages: Sequence[Message],
        reply: Message,
        tools: Sequence[ToolSpec] = (),
        options: Mapping[str, Any] | None = None,
        previous: Call | None = None,
    ) -> tuple[list[int], list[int]]:
        """The tokens of the prompt, and of `reply` as the template writes it, up to the one that ends the turn."""
        *chat, reply = self._without_stray_marks([*messages, reply])
        if reply.get("images"):
            raise InputError("an assistant's turn to learn can't hold an image")
        if isinstance(said := reply.get("content"), str) and (spelt := self._layout.escaper.spelt_in_reply(said)):
            warn_once(
                f"An answer spells the control token {spelt}, which is trained as text. If it is meant to end the "
                "turn, remove it: the template adds that token. To teach the token, list it in chat.allowed_special."
            )
        texts = self._layout.answering(chat, reply, tools, {**self.config.template_options, **(options or {})})
        asked, whole = (self._prompt_tokens(text, images_of(chat), previous) for text in texts)
        # One token may hold the end of the prompt and the start of the reply. It is then the reply's.
        start = shared_length(asked, whole)
        target = whole[start:]
        ends = [i for i, token in enumerate(target) if token in self.eos_ids]
        while len(ends) > 1 and not self.decode(target[ends[-2] + 1 : ends[-1]]).strip():
            ends.pop()
        if ends:
            return whole[:start], target[: ends[-1] + 1]
        end = self._end_token(bool(reply.get("tool_calls")))
        return whole[:start], target + ([] if end is None else [end])

    def answered(self, turn: Turn, text: str) -> tuple[Sequence[int], list[int]]:
        """The tokens of the prompt for `turn`, and of `text` as its whole reply."""
        marks = self.dialect.thinking
        if turn.choices is None and turn.pattern is None:
            asked, tokens = self.demonstration(turn.messages, {"role": "assistant", "content": text})
            skips_thought = marks.close not in text and marks.close in self.decode(tokens)
        else:  # a constraint can change the prompt, and fixes what may stand between it and the reply
            prompt = self.prepare(turn)
            asked, skips_thought = list(prompt.tokens), prompt.thought is not None
            lead = prompt.thought.closing if prompt.thought else self.gap
            end = next(iter(self.eos_ids)) if prompt.end_token is None else prompt.end_token
            tokens = [*self._tokenize(lead + text.removeprefix(self.gap)), end]
        if skips_thought:
            warn_once(
                "The warm start's answers have no thinking, so they teach the model to skip it. To keep it, set "
                "warm_start.source to samples or teacher. To do without it, set enable_thinking to false."
            )
        return asked, tokens

    def _end_token(self, is_call: bool) -> int | None:
        ends = [end for end in (self.dialect.call_end if is_call else None, *self.dialect.reply_ends) if end]
        return self._added_tokens[ends[0]] if ends else next(iter(self.eos_ids), None)

    def _without_stray_marks(self, messages: Sequence[Message]) -> list[Message]:
        """Strips from each reply the leading `gap`, which the template adds, and image marks with no image."""
        marks = [PLACE, self.decode([self._image_tokenizer().placeholder])] if images_of(messages) else []

        def cleaned(message: Message) -> Message:
            if message["role"] != "assistant" or not isinstance(text := message.get("content"), str):
                return message
            if self.config.version == 1 and isinstance(text, Completion):  # which then lacked the prompt's tag
                text = text.removeprefix(self._layout.opened)
            if not message.get("images"):
                for mark in marks or [PLACE] * (PLACE in text and self._placeholder is not None):
                    text = text.replace(mark, "")
            return {**message, "content": text.removeprefix(self.gap)}

        return list(map(cleaned, messages))

    @cached_property
    def gap(self) -> str:
        """The leading space that some templates expect the reply to supply, as after SmolVLM's `Assistant:`."""
        if not self._tokenizer.chat_template or self.piece(*self._anchor) != "a":  # such a tokenizer adds its own
            return ""
        asked = self._renderer.probe([QUESTION], opens_turn=True)
        whole = self._renderer.probe([QUESTION, {"role": "assistant", "content": "probe"}])
        return " " * whole.startswith(f"{asked} probe")
