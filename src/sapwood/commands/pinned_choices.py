"""Puts the real list in place of `env.choices: auto`, so that whatever reads a run's config needs none of its data."""

import weakref

from sapwood.config.schema import Config
from sapwood.system.exits import user_code
from sapwood.text.data.version import reading_as
from sapwood.text.envs.dataset import AUTO, DatasetEnv


def pin_choices(config: Config) -> Config:
    entry, choices = config.env.entry, config.env.options.get("choices")
    if not (isinstance(entry, type) and issubclass(entry, DatasetEnv) and isinstance(choices, str) and choices == AUTO):
        return config
    with user_code("the environment"), reading_as(config.data.version):
        env = config.env.model_copy(update={"choices": config.env.bind()().listed_choices})
    weakref.finalize(env, id, config.env)  # keeps the original alive, since the file of any env.rows goes with it
    return config.model_copy(update={"env": env})
