"""`sapwood eval --data`: another file stands in as a run's test file, for one evaluation."""

from pathlib import Path
from typing import Any

from sapwood.commands.launch import resumed_config
from sapwood.config.interpolation import escaped
from sapwood.config.loading import Overrides, as_list, override_keys
from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.core.objects import saved_reference
from sapwood.runs.run_folder import Run
from sapwood.system.exits import user_code
from sapwood.text.data.readers import MAX_ROWS
from sapwood.text.envs.row_env import RowEnv
from sapwood.text.setup import TextSetup

_OWN_SPLIT = {"holdout": 0, "test_split": None, "test_encoding": None, "test_image_folder": None}
"""Undoes the options that describe the run's own held-out rows."""


def config_for_data(run: Run, overrides: Overrides, data: Any) -> Config:
    """`data` is what `env.test_path` or `env.test_rows` takes. All its rows are scored, and no Inspect task is."""
    if isinstance(data, str) and not data:  # as from an unset variable. As a path it would be the working directory.
        raise InputError("--data needs a file")
    env = resumed_config(run.folder, overrides).env
    if not (isinstance(env.entry, type) and issubclass(env.entry, RowEnv) and "test_path" in env.options):
        raise InputError(
            f"{run.folder} can't be scored on another file, because its environment, {saved_reference(env.name)}, has "
            "no test_path option. The dataset, supervised and agent environments do."
        )
    if key := next(
        (x for x in override_keys(overrides) if x in ("env.test_path", "env.test_rows", "env.holdout")), None
    ):
        raise InputError(f"{key} would be ignored, because --data gives the rows to score")
    defaults = {f"env.{name}": value for name, value in _OWN_SPLIT.items() if name in env.options}
    rows = {"env.test_path": escaped(str(data))} if isinstance(data, str | Path) else {"env.test_rows": data}
    whole = {"eval.max_tasks": MAX_ROWS, "eval.inspect": []}
    return resumed_config(run.folder, [defaults | whole, *as_list(overrides), rows])


def setup_for_data(run: Run, config: Config) -> TextSetup:
    """The rows of its training file that the run held out were never trained on, so they may be scored."""
    own = run.saved_config()["env"]
    with user_code("the environment"):
        setup = TextSetup(config)
    if not own.get("test_path") and not own.get("test_split"):
        setup.builder.leave_out_repeated(own.get("holdout", 0))
        setup.held_out_tasks = len(setup.builder.held_out)
    return setup
