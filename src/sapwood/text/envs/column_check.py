"""Refuses a reward that names a column which no row has."""

from collections.abc import Iterable

from sapwood.config.choice import RewardChoice
from sapwood.core.errors import InputError, suggest
from sapwood.core.objects import saved_reference
from sapwood.core.reward_form import FORMS
from sapwood.rewards.arguments import has_value
from sapwood.rewards.weighted import leaves_of
from sapwood.text.data.row import Row
from sapwood.text.envs.env import Task


def refuse_missing_columns(reward: RewardChoice, tasks: Iterable[Task]) -> None:
    """Reads tasks only until each column has been seen, which is usually in the first."""
    leaves = [(leaf, leaf.form) for leaf in leaves_of(reward)]
    missing = [(name, form, leaf) for leaf, form in leaves for name in form.required(leaf.options)]
    columns: set[str] = set()
    missing = [(name, form, leaf) for name, form, leaf in missing if not has_value(name, form, {}, None)]
    for task in tasks if missing else ():
        columns.update(map(str, row := Row(task.row)))
        missing = [(name, form, leaf) for name, form, leaf in missing if not has_value(name, form, row, task.answer)]
        if not missing:
            return
    for name, _, leaf in missing:
        raise InputError(
            f"the reward {saved_reference(leaf.name)} takes `{name}`, and no row has such a column. "
            f"{suggest(name, columns)} If it is no column, give it as an option or with functools.partial. "
            f"A reward takes {FORMS}"
        )
