"""A run's own copy of `env.rows`, so that it goes on without the object that they came from."""

from pathlib import Path

from sapwood.config.row_file import is_row_file
from sapwood.config.schema import Config
from sapwood.system.files import write_atomically


def with_kept_rows(config: Config) -> Config:
    """The config as its run saves it, with `env.path` naming the copy that `keep_rows` makes."""
    if not is_row_file(path := config.env.options.get("path", "")) or config.output_dir is None:
        return config
    kept = type(path)(config.output_dir / Path(path).name)  # text or a path, as the environment takes it
    return config.model_copy(update={"env": config.env.model_copy(update={"path": kept})})


def keep_rows(config: Config) -> Config:
    """Copies any rows into the run folder, and returns `with_kept_rows(config)`."""
    kept = with_kept_rows(config)
    if (path := kept.env.options.get("path", "")) != config.env.options.get("path", ""):
        write_atomically(Path(path), Path(config.env.options["path"]))
    return kept
