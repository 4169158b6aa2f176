"""What request bodies share: the base of their models, and their common fields."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Stops = Annotated[list[Stop], Field(max_length=16)]
TokenCount = Annotated[int, Field(ge=1)]
Json = dict[str, Any]


class Body(BaseModel):
    """Unknown keys are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class CommonFields(Body):
    """The fields that have one name and one meaning on every route."""

    model: str | None = None
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = -1
    seed: int | None = None
    stream: bool = False


class TemplateOptions(Body):
    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None


class ChatExtensions(Body):
    """The fields that every chat route takes, though neither OpenAI's API nor Anthropic's has them."""

    chat_template_kwargs: TemplateOptions = TemplateOptions()
    thinking_budget: Annotated[int, Field(ge=0)] | None = Field(
        None, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget")
    )
    choices: Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(max_length=1000)] | None = None
    """An empty list asks for a free reply, even from a model that has choices of its own."""


def only_types(kinds: Collection[str], advice: str, default: str | None = None) -> BeforeValidator:
    """Refuses, with `advice`, an object whose `type` is none of `kinds`. One that has no type gets the `default`."""

    def check(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if (kind := given.get("type") or default) is None:
            raise ValueError(f"it needs a type: one of {', '.join(kinds)}")
        if not isinstance(kind, str) or kind not in kinds:
            raise ValueError(f"the type {kind!s:.60} is not supported, only {', '.join(kinds)}. {advice}")
        return given | {"type": kind}

    return BeforeValidator(check)


def text_or_list(item: Any, key: str, **others: str) -> BeforeValidator:
    """Lets a string stand for one `item` that has it as `key`. A union with `str` would muddle every error."""
    return BeforeValidator(
        lambda given: [{key: given, **others}] if isinstance(given, str) else given,
        json_schema_input_type=str | list[item],
    )


def refuse_keys(advice: Mapping[str, str]) -> Any:
    """A model's validator that refuses each of these keys, unless it is empty or false, with its advice."""

    def check(data: Any) -> Any:
        for key in advice if isinstance(data, dict) else ():
            if data.get(key):
                raise ValueError(f"{key} is not supported. {advice[key]}")
        return data

    return model_validator(mode="before")(staticmethod(check))
