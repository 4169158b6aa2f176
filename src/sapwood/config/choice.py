"""A config's pick from a registry: a name, with options that are checked against the entry's signature."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict, PydanticUserError, SerializationInfo, model_serializer
from pydantic.functional_validators import model_validator

from sapwood.config.base import Section, locate
from sapwood.config.options import UNSET, schema_of_options
from sapwood.config.permissions import permit_code
from sapwood.core.errors import InputError
from sapwood.core.objects import is_live, saved_reference
from sapwood.core.registry import ADVANTAGES, ENVS, LOSSES, POLICIES, REWARDS, Registry
from sapwood.core.reward_form import FORMS, RewardForm, reward_form
from sapwood.core.traits import Traits, traits_of
from sapwood.system.extras import require_extra
from sapwood.system.secrets import remember_secrets_in

MAX_REWARD_PARTS = 64


class Choice(Section):
    """Written `name`, or `{name: name, option: value}`."""

    model_config = ConfigDict(extra="allow")
    registry: ClassVar[Registry]
    arguments: ClassVar[tuple[str, ...]] = ()
    """What an entry is called with, besides its options."""
    default: ClassVar[str | None] = None
    """The entry to use when options are given without a name."""

    name: str

    @classmethod
    def spelt_out(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @classmethod
    def permitted_entry(cls, name: str) -> Callable[..., Any]:
        """Imports the entry, if a submitted job may."""
        if ":" in name or is_live(name):
            permit_code(saved_reference(name))
        entry = cls.registry.get(locate_file(name))
        if (traits := traits_of(entry)).runs_code:
            permit_code(name)
        if traits.needs_extra:
            require_extra(*traits.needs_extra)
        return entry

    @classmethod
    def options_schema(cls, name: str) -> type[Section]:
        entry = cls.permitted_entry(name)
        try:
            return schema_of_options(entry, len(cls.arguments), cls._form_of(entry))
        except (NameError, TypeError, AttributeError, PydanticUserError) as error:
            raise InputError(f"can't read the options of {name} from its signature: {error}") from None

    @classmethod
    def _form_of(cls, entry: Callable[..., Any]) -> RewardForm | None:
        return None

    @model_validator(mode="before")
    @classmethod
    def _check_options(cls, data: Any) -> Any:
        data = cls.spelt_out(data)
        if not isinstance(data, Mapping) or not isinstance(name := data.get("name", cls.default), str):
            raise ValueError(f"name the {cls.registry.kind}, as NAME or as {{name: NAME, option: value}}")
        own = {key: value for key, value in data.items() if key in cls.model_fields}
        options = cls.options_schema(name).model_validate({key: x for key, x in data.items() if key not in own})
        name = locate_file(name)
        cls._check_call(name, cls.registry.get(name))
        return {**own, "name": name, **{key.removeprefix("option_"): x for key, x in options if x is not UNSET}}

    @classmethod
    def _check_call(cls, name: str, entry: Callable[..., Any]) -> None:
        if inspect.isabstract(entry):
            raise ValueError(f"{name} must define {' and '.join(sorted(getattr(entry, '__abstractmethods__', ())))}")
        if not isinstance(entry, type):
            signature = inspect.signature(entry)
            positional = [p for p in signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
            try:
                signature.replace(parameters=positional).bind(*cls.arguments)
            except TypeError:
                raise ValueError(f"{name} must take ({', '.join(cls.arguments)}), and any options after a *") from None

    @model_serializer
    def _as_written(self, info: SerializationInfo) -> dict[str, Any]:
        parameters = inspect.signature(self.entry).parameters if info.exclude_defaults else {}
        return {key: value for key, value in self if key not in parameters or value != parameters[key].default}

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def entry(self) -> Callable[..., Any]:
        return self.registry.get(self.name)

    @property
    def traits(self) -> Traits:
        return traits_of(self.entry)

    def bind(self) -> Callable[..., Any]:
        """The entry with its options filled in."""
        return partial(self.entry, **self.options)


class AdvantageChoice(Choice):
    registry = ADVANTAGES
    arguments = ("groups",)
    default = "grpo"


class LossChoice(Choice):
    registry = LOSSES
    arguments = ("batch",)
    default = "ppo"


class RewardChoice(Choice):
    registry = REWARDS
    arguments = ("completion", "row")

    @classmethod
    def spelt_out(cls, data: Any) -> Any:
        """A list is short for the parts of a weighted sum, so an override may also set its items by number."""
        if isinstance(data, list):
            return {"name": "weighted", "parts": data}
        if isinstance(data, Mapping) and data and all(str(key).isdecimal() for key in data):
            return {"parts": data}
        return super().spelt_out(data)

    @classmethod
    def _form_of(cls, entry: Callable[..., Any]) -> RewardForm | None:
        return reward_form(entry)

    @classmethod
    def _check_call(cls, name: str, entry: Callable[..., Any]) -> None:
        if reward_form(entry) is None:
            taken = ", ".join(inspect.signature(entry).parameters)
            raise ValueError(f"{saved_reference(name)} takes ({taken}), and must take {FORMS}")

    @property
    def form(self) -> RewardForm:
        form = reward_form(self.entry)
        assert form is not None
        return form

    @model_validator(mode="before")
    @classmethod
    def _check_parts(cls, data: Any) -> Any:
        rewards = [data]
        for reward in rewards:  # it grows, with the parts of each
            if isinstance(reward := cls.spelt_out(reward), Mapping) and reward.get("name") == "weighted":
                rewards += parts if isinstance(parts := reward.get("parts"), list) else []
            if len(rewards) > MAX_REWARD_PARTS + 1:
                raise ValueError(f"a reward can have at most {MAX_REWARD_PARTS} parts")
        remember_secrets_in(data)  # an environment may make its reward in code, outside any config
        return data


class EnvChoice(Choice):
    registry = ENVS


class PolicyChoice(Choice):
    registry = POLICIES
    arguments = ("spaces",)
    default = "mlp"


def locate_file(reference: str) -> str:
    source, _, name = reference.rpartition(":")
    if not source.endswith(".py"):
        return reference
    return f"{locate(getattr(reference, 'folder', Path()) / os.path.expanduser(source))}:{name}"


def named_traits(kind: type[Choice], given: Any) -> Traits:
    """The traits of the entry that a config's section names, before the config is validated."""
    choice = kind.spelt_out(given)
    if not isinstance(choice, Mapping | kind) or not isinstance(name := dict(choice).get("name"), str):
        return Traits()
    try:
        return traits_of(kind.permitted_entry(name))
    except ValueError:  # it is reported later, with the config's other errors
        return Traits()


def env_traits(data: Mapping[str, Any]) -> Traits:
    return named_traits(EnvChoice, data.get("env"))
