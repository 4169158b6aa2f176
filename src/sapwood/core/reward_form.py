"""`RewardForm`: which library's convention a reward function follows, read from its parameters' names."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from typing import Any, Literal

TRL = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"})
VERL = frozenset({"data_source", "solution_str", "ground_truth", "extra_info"})
VERL_BATCH = frozenset(f"{name}s" for name in VERL)
VERIFIERS = frozenset({"prompt", "completion", "answer", "info", "state", "task", "parser"})
VERIFIERS_GROUP = frozenset({"answers", "infos", "states", "tasks", "parser"})
FORMS = """(completion, row), and any options after a *. Or it may take arguments by name, as in:
  TRL        (completions, **kwargs), also prompts, completion_ids and any column; it returns a list
  verl       (data_source, solution_str, ground_truth, extra_info)
  verifiers  (completion, answer, **kwargs), also prompt, info, state, task, parser and any column"""

_OF_A_GROUP = frozenset({"prompts", "completions", "completion_ids", "states", "solution_strs"})
_OF_ONE = frozenset({"completion", "state", "solution_str"})
_FOREIGN = (TRL | VERL | VERL_BATCH | VERIFIERS | VERIFIERS_GROUP) - {"completion", "task"}
"""Names that mark another library's form. `(completion, task)` reads as well as a completion and its row."""
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class RewardForm:
    kind: Literal["positional", "named", "group"]
    """Called with a completion and its row, by name for one episode, or by name with a list for each argument."""
    parameters: Mapping[str, Parameter]
    """Without `*args`, `**kwargs` and, if it is called by name, what `functools.partial` has filled in."""
    has_kwargs: bool
    filled: frozenset[str]
    """The keywords that `functools.partial` has filled in."""

    @property
    def supplied(self) -> frozenset[str]:
        """The names that Sapwood has values for, besides the row's columns."""
        by_kind = {"named": VERL | VERIFIERS, "group": TRL | VERL_BATCH | VERIFIERS_GROUP}
        return by_kind.get(self.kind, frozenset())

    @property
    def misleading_name(self) -> str | None:
        """A parameter of a positional function whose name suggests that it was written to be called by name."""
        first = list(self.parameters)[:2] if self.kind == "positional" else []
        return None if "row" in first else next((name for name in reversed(first) if name in _FOREIGN), None)

    def required(self, options: Mapping[str, Any]) -> list[str]:
        """The parameters that need a value by name, and have neither a default nor an option."""
        named = {} if self.kind == "positional" else self.parameters
        return [name for name, each in named.items() if each.default is each.empty and name not in options]


def reward_form(function: Callable[..., Any]) -> RewardForm | None:
    """None if the function fits no form. An adapter of the form `(completion, row)` is that, whatever it wraps."""
    own = _wrappers_signature(function)
    if own and (form := _form(function, own)) and form.kind == "positional":
        return form
    return _form(function, inspect.signature(function))


def _form(function: Callable[..., Any], signature: inspect.Signature) -> RewardForm | None:
    filled = unwrap_partial(function)[1]
    named = {name: each for name, each in signature.parameters.items() if each.kind not in _VARIADIC}
    has_kwargs = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    names, first = named.keys() - filled, list(named)[:2]
    is_group, has_reply = bool(names & _OF_A_GROUP), bool(names & (_OF_A_GROUP | _OF_ONE))
    is_by_name = "row" not in first and all(each.kind is not each.POSITIONAL_ONLY for each in named.values())
    if isinstance(function, type) or _takes_two(signature):
        is_foreign = has_kwargs and has_reply and not _FOREIGN.isdisjoint(first)
        if not (is_by_name and (is_foreign or names >= VERL or names >= VERL_BATCH)):
            return RewardForm("positional", named, has_kwargs, filled)
    elif not (is_by_name and (has_reply or (has_kwargs and names & (VERL | VERIFIERS)))):
        return None
    open_parameters = {name: each for name, each in named.items() if name in names}
    return RewardForm("group" if is_group else "named", open_parameters, has_kwargs, filled)


def unwrap_partial(function: Callable[..., Any]) -> tuple[Callable[..., Any], frozenset[str]]:
    """The function inside any number of `functools.partial`s, and the keywords that they fill in."""
    filled = frozenset[str]()
    while isinstance(function, partial):
        filled = filled.union(function.keywords)
        function = function.func
    return function, filled


def _wrappers_signature(function: Callable[..., Any]) -> inspect.Signature | None:
    """That of a `functools.wraps` wrapper itself, unless it passes on `*args`."""
    inner = unwrap_partial(function)[0]
    if not (inspect.isfunction(inner) and hasattr(inner, "__wrapped__")):
        return None
    own = inspect.signature(inner, follow_wrapped=False)
    return None if any(each.kind is each.VAR_POSITIONAL for each in own.parameters.values()) else own


def _takes_two(signature: inspect.Signature) -> bool:
    positional = [each for each in signature.parameters.values() if each.kind is not each.KEYWORD_ONLY]
    try:
        signature.replace(parameters=positional).bind("completion", "row")
    except TypeError:
        return False
    return True
