"""`Prompting`: how a trained model is asked, so that it answers as it did in evaluation."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, Self

from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Turn
from sapwood.config.loading import map_text
from sapwood.config.sections import ChatConfig
from sapwood.core.registry import ENVS
from sapwood.system.secrets import HIDDEN
from sapwood.text.data.row import Row, Template

if TYPE_CHECKING:
    from sapwood.engine.model.base_model import Model

log = logging.getLogger(__name__)

_OPENING = re.compile(r"(?<!\\)(\\*+)\$\{(oc\.env:\w+\})?")
"""In a saved config, an escaped `${` or a reference to a secret."""


@dataclass(frozen=True)
class RowTemplates:
    """How a row of data becomes a prompt: the `dataset` environment's options of these names."""

    system: str | None = None
    prompt: str | None = None
    image: str | None = None
    data_version: Literal[1, 2] = 2
    is_supervised: bool = False
    """Whether the rows were demonstrations, which have the reply too."""


@dataclass(frozen=True)
class Prompting:
    """What all of a run's rollouts were prompted and sampled with. The model was trained only under these.

    Exports store it, so a field keeps its name and its meaning.
    """

    system: str | None = None
    """The system message, if it was the same for every task."""
    choices: Sequence[str] | None = None
    stops: tuple[str | int, ...] = ()
    chat: ChatConfig = field(default_factory=ChatConfig)
    thinking_budget: int | None = None
    max_tokens: int | None = None
    image_size: int | None = None
    rows: RowTemplates | None = None
    """None if the environment made its prompts in code, as an agent or a task app does."""

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Self:
        """From a run's saved config. None of the user's code is imported."""
        name, sampling = saved["env"]["name"], saved["sampling"]
        asked = {"env": {key: saved["env"].get(key) for key in ("system", "prompt", "image", "choices")}}
        given = map_text(asked | {"sampling": {"stop": sampling["stop"]}, "chat": saved.get("chat")}, _as_written)
        env, rows = given["env"], None
        system, choices = env["system"], env["choices"]
        if name == "dataset":
            rows = RowTemplates(system, env["prompt"], env["image"], saved["data"]["version"])
        if name in ("dataset", "agent"):
            system = _fixed_text(system)
        elif not isinstance(system, str) or "{" in system:  # the options of other environments may mean anything
            system = None
        if is_supervised := ENVS.builtin_traits(name).is_supervised:
            rows = RowTemplates(image=env["image"], data_version=saved["data"]["version"], is_supervised=True)
        return cls(
            system,
            choices if isinstance(choices, list) and choices and all(isinstance(x, str) for x in choices) else None,
            (*given["sampling"]["stop"], *sampling["stop_token_ids"]),
            ChatConfig.parse(given["chat"]),
            sampling.get("thinking_budget"),
            None if is_supervised else sampling["max_new_tokens"],  # it sampled nothing, so its cap was never tried
            saved["model"].get("image_size"),
            rows,
        )

    @property
    def system_template(self) -> str | None:
        """The system message's template, if it has columns in it. Only a row can fill it."""
        return self.rows.system if self.rows and self.system is None else None

    def template(self, model: "Model", image_size: int | None = None) -> ChatTemplate:
        images = cache(partial(model.image_tokenizer, image_size or self.image_size))
        return ChatTemplate(model.tokenizer, model.eos_ids, images, self.chat, self.thinking_budget)

    def completed(self, turn: Turn) -> Turn:
        """`turn` with the system message and the choices, where it gives none. Empty `choices` ask for free text."""
        messages = turn.messages
        if self.system is not None and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self.system}, *messages]
        has_own_form = turn.tools or turn.schema or turn.continues or turn.pattern is not None
        choices = self.choices if turn.choices is None and not has_own_form else turn.choices
        return replace(turn, messages=messages, choices=choices or None)


def _fixed_text(system: str | None) -> str | None:
    template = None if system is None else Template(system, "env.system")
    return template.text(Row()) if template and not template.fields else None


def _as_written(key: str, saved: str) -> str:
    """A saved config's text without its escapes. A secret is not looked up, since an export must not hold it."""

    def restored(found: re.Match[str]) -> str:
        pairs, is_escaped = divmod(len(found[1]), 2)
        return "\\" * pairs + (found[0].lstrip("\\") if is_escaped or not found[2] else HIDDEN)

    text = HIDDEN if saved == "???" else _OPENING.sub(restored, saved)
    if text.count(HIDDEN) > saved.count(HIDDEN):
        log.warning("%s held a secret, which the run didn't save. The model is given %s in its place.", key, HIDDEN)
    return text
