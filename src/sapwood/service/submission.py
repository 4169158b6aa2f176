"""Turns a submitted job into a config that the operator allows."""

import base64
import binascii
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from sapwood.commands.starting_point import pin_start
from sapwood.config.choice import env_traits
from sapwood.config.interpolation import escaped
from sapwood.config.loading import compose
from sapwood.config.model import ModelConfig
from sapwood.config.permissions import Permissions, is_offered_model, restricted_to
from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.net.server import ApiError
from sapwood.service.data_check import check_data
from sapwood.service.job_sizes import check_sizes
from sapwood.system.files import write_atomically
from sapwood.text.data.sources import HUB_PREFIX, KINDS, data_suffix
from sapwood.text.envs.task_app import TaskAppEnv

MAX_EPISODES = 2**53
"""The most episodes in one job. The limit keeps every count exact in JSON and in SQLite."""
_KEYS = {"data": "env.path", "test_data": "env.test_path"}


class Upload(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(description="Only its extension is used.")
    base64: str


class Submission(BaseModel):
    model_config = ConfigDict(extra="forbid")
    config: dict[str, Any] = Field(description="A config file's content, in Sapwood's keys or Synth's tables.")
    data: Upload | None = Field(None, description="The file that becomes env.path.")
    test_data: Upload | None = Field(None, description="The file that becomes env.test_path.")
    secret_keys: list[str] = Field([], description="Dotted keys to keep out of the run folder, whatever their names.")


def accept(submission: Submission, folder: Path, permissions: Permissions | None, max_upload_bytes: int) -> Config:
    """Validates a submission, saves any upload in `folder`, and checks its data or app. No `permissions` trusts it."""
    given = {field: x for field, x in {"data": submission.data, "test_data": submission.test_data}.items() if x}
    uploads = _save(given, folder, max_upload_bytes)
    permissions = permissions and replace(permissions, uploads=list(uploads.values()))
    with restricted_to(permissions):
        data, _ = compose(submission.config, [{_KEYS[field]: escaped(str(path))} for field, path in uploads.items()])
        model, traits = data.get("model") or {}, env_traits(data)
        if permissions and traits.is_control:  # model.name is unused, and its default must pass
            permissions = replace(permissions, models=[*permissions.models, ModelConfig.model_fields["name"].default])
        elif permissions and isinstance(model, dict):
            data["model"] = {"name": next(iter(permissions.models))} | model
    if traits.key_variable and data["env"].get("api_key") is None:
        data["env"]["api_key"] = ""  # not the default, which would be the operator's own key
    with restricted_to(permissions):
        config = Config.parse(data)
    if permissions:
        check_sizes(config, permissions.sizes)
    if config.loop.iterations * config.loop.batch_size * config.loop.group_size > MAX_EPISODES:
        raise InputError("loop.iterations, loop.batch_size and loop.group_size ask for too many episodes")
    if (warm := config.warm_start) and warm.steps * warm.batch_size * warm.group_size > MAX_EPISODES:
        raise InputError("warm_start.steps, batch_size and group_size ask for too many episodes")
    if permissions and _reads_a_file(config):
        try:
            check_data(config)
        except InputError as error:  # the submitter knows an upload by their own name for it
            message = str(error)
            for field, path in uploads.items():
                message = message.replace(str(path), given[field].name)
            raise InputError(message) from None
    check_app(config)
    pinned = pin_start(config)
    base = pinned.teacher.name if pinned.teacher and config.teacher and not config.teacher.name else None
    if base not in (None, config.model.name):  # teacher.init_from has brought its own base model
        with restricted_to(permissions):
            is_offered_model(str(base))
    return pinned


def _reads_a_file(config: Config) -> bool:
    options = config.env.options if config.env.name in config.env.registry.builtins else {}
    paths = list(filter(None, map(options.get, ("path", "test_path"))))
    return bool(paths) and not any(path.startswith(HUB_PREFIX) for path in paths)


def check_app(config: Config) -> None:
    """Checks that this machine, which will run the job, can reach its task app."""
    if config.env.traits.key_variable and isinstance(env := config.env.bind()(), TaskAppEnv):
        env.splits()


def _save(uploads: Mapping[str, Upload], folder: Path, max_bytes: int) -> dict[str, Path]:
    """Takes each upload, and gives its path, by the name of its field. The limit is on all of them together."""
    paths, size = dict[str, Path](), 0
    for field, upload in uploads.items():
        if (suffix := data_suffix(upload.name)) is None:
            raise InputError(f"{field}.name must be the name of {KINDS}")
        try:
            content = base64.b64decode(upload.base64, validate=True)
        except (binascii.Error, ValueError):
            raise InputError(f"{field}.base64 is not Base64") from None
        if (size := size + len(content)) > max_bytes:
            what = "the data files together are" if paths else "the data file is"
            raise ApiError(413, f"{what} over this service's limit of {max_bytes / 1e6:g} MB (--max-upload-mb)")
        paths[field] = folder / f"{field}{suffix}"
        write_atomically(paths[field], content)
    return paths
