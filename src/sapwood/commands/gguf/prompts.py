"""`Prompts`: the text that Sapwood puts around a chat's messages, for other programs' templates to reproduce."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sapwood.chat.renderer import QUESTION, THINKING_SWITCH, Renderer
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Turn
from sapwood.core.errors import InputError
from sapwood.core.records import Message
from sapwood.engine.model.vocabulary import Vocabulary
from sapwood.runs.prompting import Prompting

_PLAIN_LAYOUT = (
    "{% for m in messages %}{{ m.role | capitalize }}{{ ': ' + m.content + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MARK = "probe0text"


@dataclass(frozen=True)
class Frame:
    """The fixed text of a chat without tools. A field that names two roles is what stands between their messages."""

    before_user: str
    """Opens a chat that has no system message. It may hold the template's own."""
    before_system: str
    system_user: str
    user_assistant: str
    assistant_user: str
    asking: str
    """Follows the last user message."""


class Prompts:
    def __init__(self, vocabulary: Vocabulary, prompting: Prompting) -> None:
        self.prompting, self._tokenizer = prompting, vocabulary.tokenizer
        self.template = ChatTemplate(
            self._tokenizer, vocabulary.eos_ids, config=prompting.chat, thinking_budget=prompting.thinking_budget
        )

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply. The tokenizer's own EOS comes first, and then the run's."""
        first, rest = self.template.eos_ids[:1], self.template.eos_ids[1:]
        return list(dict.fromkeys([*first, *(stop for stop in self.prompting.stops if isinstance(stop, int)), *rest]))

    @property
    def choices(self) -> Sequence[str]:
        """As the model writes them, with the leading space that some templates leave to the reply."""
        return self.template.prepare(Turn([QUESTION], choices=self.prompting.choices)).choices or ()

    def frame(self, options: Mapping[str, Any] | None = None) -> Frame | None:
        """None if the template refuses a system message, or writes a message other than once."""
        try:
            before_user, asking = self._around(["user"], options)
            before_system, system_user, user_assistant, assistant_user, _ = self._around(
                ["system", "user", "assistant", "user"], options
            )
        except (InputError, ValueError):
            return None
        return Frame(before_user, before_system, system_user, user_assistant, assistant_user, asking)

    def _around(self, roles: Sequence[str], options: Mapping[str, Any] | None) -> list[str]:
        return self._prompt([{"role": role, "content": _MARK} for role in roles], options).split(_MARK)

    def _prompt(self, messages: Sequence[Message], options: Mapping[str, Any] | None = None) -> str:
        turn = Turn(messages, options=options or {}, choices=self.prompting.choices)
        return self.template.decode(self.template.prepare(turn).tokens)

    def jinja(self) -> str:
        """The model's template, with the run's options set and its system message as the default."""
        own = self._tokenizer.get_chat_template() if self._tokenizer.chat_template else _PLAIN_LAYOUT
        options, ending = self._settings() if self._tokenizer.chat_template else ({}, "")
        # Not defaults: llama.cpp passes enable_thinking whether or not the request has it.
        text = "".join(f"{{%- set {name} = {_jinja_literal(value)} %}}" for name, value in options.items())
        if "date_string" in own and "date_string" not in options:
            text += "{%- set date_string = not_defined %}"  # llama.cpp passes today's, and Llama 3.1 has a fixed one
        if self.prompting.system:
            system = _jinja_literal([{"role": "system", "content": self.prompting.system}])
            text += (
                f"{{%- if not messages or messages[0].role != 'system' %}}{{%- set messages = {system} + messages %}}"
            )
            text += "{%- endif %}"
        if ending:
            own = own.removesuffix("\n")  # Jinja drops it only at the very end
            own += f"{{% if add_generation_prompt %}}{{{{ {_jinja_literal(ending)} }}}}{{% endif %}}"
        return text + own

    def _settings(self) -> tuple[dict[str, Any], str]:
        """The options that give Sapwood's prompt, and what it adds to open or close a thought where they can't."""
        prompt, given = self._prompt([QUESTION]), dict(self.prompting.chat.template_options)
        renderer, off, on = Renderer(self._tokenizer), {THINKING_SWITCH: False} | given, {THINKING_SWITCH: True} | given
        # The switch is left to the request only where llama.cpp's default, which is on, is also the template's.
        is_on = renderer.render([QUESTION], options=given) == renderer.render([QUESTION], options=on)
        candidates = [given if is_on else on, off]
        rests = [prompt.removeprefix(renderer.render([QUESTION], options=options)) for options in candidates]
        options, rest = min(zip(candidates, rests, strict=True), key=lambda pair: len(pair[1]))
        return options, "" if rest == prompt else rest


def _jinja_literal(value: Any) -> str:
    """Only the escapes that both Jinja and llama.cpp's implementation of it read."""
    if isinstance(value, str):
        return "'" + value.translate({ord("\\"): r"\\", ord("'"): r"\'", ord("\n"): r"\n", ord("\r"): r"\r"}) + "'"
    if isinstance(value, list):
        return "[" + ", ".join(map(_jinja_literal, value)) + "]"
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_jinja_literal(key)}: {_jinja_literal(x)}" for key, x in value.items()) + " }"
    return str(value).lower()
