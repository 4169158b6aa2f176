"""A grid of runs in one folder. Running the sweep again resumes whatever is unfinished."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sapwood.commands import launch
from sapwood.commands.pinned_choices import pin_choices
from sapwood.commands.starting_point import pin_start
from sapwood.config.interpolation import escaped
from sapwood.config.loading import load_config, load_continued_config
from sapwood.config.saving import saved_form, secrets_of
from sapwood.config.schema import Config
from sapwood.config.syntax import read_value
from sapwood.core.errors import InputError
from sapwood.runs.account import Account
from sapwood.runs.reports import OnStep
from sapwood.runs.run_folder import Run
from sapwood.runs.status import status_of
from sapwood.system.secrets import hide_secrets

_SPEED_KEYS = ("token_budget", "kv_cache_gb", "cuda_graphs")
"""Keys of `model` that change no result, and whose defaults differ between releases."""


@dataclass(frozen=True)
class Point:
    settings: dict[str, str]
    """The keys that vary, as they were typed."""
    config: Config
    run: Run

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())

    @property
    def is_finished(self) -> bool:
        return self.run.exists() and status_of(self.run).state == "finished"

    def train(self, on_step: OnStep) -> Run:
        if self.run.config_path.exists():
            return launch.continue_run(pin_start(self.config), False, on_step)
        return launch.train(self.config, on_step=on_step)

    def result(self) -> dict[str, Any]:
        """The settings, then the last batch's reward and the latest held-out scores."""
        row: dict[str, Any] = {key: _number_or_text(value) for key, value in self.settings.items()}
        row |= {"run": self.run.folder.name, "finished": self.is_finished, "training_reward": None}
        if not self.run.exists():
            return row
        account = Account.of(self.run)
        if account.step:
            row["training_reward"] = account.history.lines[-1]["reward"]
        if not account.latest:
            return row
        before = account.scores[0]  # after a break it may be a trained model's, and even the latest
        return row | {"reward_before": None if before["global_step"] else before["reward_mean"], **account.latest}


def plan_sweep(config_file: Path, arguments: Sequence[str], folder: Path) -> list[Point]:
    """Every point's config is checked before any is trained."""
    grid = {}
    for argument in arguments:
        key, equals, values = argument.partition("=")
        if not equals or key == "output_dir" or key in grid:
            raise InputError(f"can't sweep {argument!r}. Write each key once, as key=a,b; the folder is --output-dir.")
        grid[key] = list(dict.fromkeys(_split_values(values)))
    if all(len(values) == 1 for values in grid.values()):
        raise InputError("give at least one key several values, such as loop.learning_rate=1e-4,3e-4")

    points = []
    for combination in itertools.product(*grid.values()):
        chosen = dict(zip(grid, combination, strict=True))
        settings = {key: value for key, value in chosen.items() if len(grid[key]) > 1}
        overrides = tuple(f"{key}={value}" for key, value in chosen.items())
        run = Run(folder.resolve() / _folder_name(settings))
        load = partial(load_continued_config, saved=run.config_path) if run.config_path.exists() else load_config
        config = load(config_file, overrides).model_copy(update={"output_dir": run.folder})
        if secret := next((key for key, value in settings.items() if _shows_a_secret(value, config)), None):
            raise InputError(f"the values of {secret} would name folders, so they can't hold a secret")
        if run.config_path.exists() and not _is_same(dict(run.saved_config()), config):
            raise InputError(f"{run.folder} holds a run with other settings. Choose another --output-dir.")
        points.append(Point(settings, config, run))
    return points


def _shows_a_secret(value: str, config: Config) -> bool:
    return hide_secrets(value) != value or any(secret in value for secret in secrets_of(config).values())


def _is_same(saved: dict[str, Any], config: Config) -> bool:
    """Whether a saved config matches `config`. A key added in a later version is ignored if it has its default."""
    pinned = pin_choices(pin_start(config))
    saved = saved | {"output_dir": escaped(str(config.output_dir))}
    whole = saved_form(pinned)
    saved["model"] = saved["model"] | {key: x for key, x in whole["model"].items() if key in _SPEED_KEYS}
    return _is_subset(saved, whole) and _is_subset(saved_form(pinned, defaults=False), saved)


def _is_subset(part: object, whole: object) -> bool:
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(key in whole and _is_subset(value, whole[key]) for key, value in part.items())
    if isinstance(part, list) and isinstance(whole, list):
        return len(part) == len(whole) and all(map(_is_subset, part, whole))
    return part == whole


def _split_values(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for part in re.findall(r"""(?<!\w)(?:"[^"]*"|'[^']*')|.""", text, re.DOTALL):  # an apostrophe opens no quote
        depth += (part in ("[", "{")) - (part in ("]", "}"))
        if part == "," and depth == 0:
            values.append("")
        else:
            values[-1] += part
    return values


def _folder_name(settings: dict[str, str]) -> str:
    """A readable folder name. A hash is appended if sanitising it could give two points the same name."""
    name = ",".join(f"{key}={value}" for key, value in settings.items())
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", name.lower())[:100]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _number_or_text(text: str) -> object:
    value = read_value(text)
    return value if isinstance(value, int | float) else text
