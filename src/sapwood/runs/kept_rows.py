"""A run's own copy of `env.rows` and `env.test_rows`, so that it goes on without the objects that they came from."""

from pathlib import Path

from sapwood.config.given_rows import PATH_KEYS
from sapwood.config.row_file import is_row_file
from sapwood.config.schema import Config
from sapwood.system.files import write_atomically


def with_kept_rows(config: Config) -> Config:
    """The config as its run saves it, with `env.path` and `env.test_path` naming the copies that `keep_rows` makes."""
    paths = {key: path for key in PATH_KEYS.values() if is_row_file(path := config.env.options.get(key, ""))}
    if not paths or config.output_dir is None:
        return config
    # Text or a path, as the environment takes it.
    kept = {key: type(path)(config.output_dir / Path(path).name) for key, path in paths.items()}
    return config.model_copy(update={"env": config.env.model_copy(update=kept)})


def keep_rows(config: Config) -> Config:
    """Copies any rows into the run folder, and returns `with_kept_rows(config)`."""
    kept = with_kept_rows(config)
    for key in PATH_KEYS.values():
        if (path := kept.env.options.get(key, "")) != config.env.options.get(key, ""):
            write_atomically(Path(path), Path(config.env.options[key]))
    return kept
