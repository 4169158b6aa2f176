"""`Traits`: the properties that a registry entry declares, so that no other code needs to test for its name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

Entry = TypeVar("Entry", bound=Callable[..., Any])
Bounds = tuple[float, float]
"""The lowest and the highest possible reward."""
_ATTRIBUTES = ("needs_extra", "runs_code", "needs_values", "is_control")
"""These traits may also be plain attributes of an entry, which subclasses and wrappers then inherit."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """A decorator for a function or class. Subclasses and wrappers declare their own. See docs/reference/traits.md."""

    needs_extra: tuple[str, str] | None = None
    runs_code: bool = False
    # For advantages.
    needs_values: bool = False
    compares_group: bool | None = None
    imitates: bool = False
    ignores_reward: bool = False
    # For losses.
    skips_without_advantage: Literal["action", "batch"] | None = None
    on_policy_only: bool = False
    per_sequence: bool = False
    # For rewards.
    answer: Literal["text", "number", "any"] | None = None
    takes_answer_list: bool = False
    bounds: Bounds | None = None
    is_match: bool = False
    is_inline: bool = False
    loads_model: bool = False
    timeout_option: str | None = None
    # For environments.
    is_control: bool = False
    is_supervised: bool = False
    scores_itself: bool = False
    key_variable: str | None = None
    single_process_option: str | None = None
    # For action policies.
    fixed_entropy: bool = False
    is_small: bool = False
    is_large: bool = False
    needs_camera: bool = False

    @property
    def for_diagnosis(self) -> dict[str, bool | None]:
        """The traits of an advantage that a run records, since its readers import none of the user's code."""
        return {"compares_group": self.compares_group, "imitates": self.imitates}

    def __call__(self, entry: Entry) -> Entry:
        entry.sapwood_traits = entry, self  # type: ignore[attr-defined]
        return entry


def traits_of(entry: Callable[..., Any]) -> Traits:
    owner, traits = getattr(entry, "sapwood_traits", (None, Traits()))
    attributes = {name: getattr(entry, name) for name in _ATTRIBUTES if hasattr(entry, name)}
    return replace(traits if owner is entry else Traits(), **attributes)
