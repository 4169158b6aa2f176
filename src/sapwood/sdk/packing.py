"""A config file as the body of a submission: composed and checked here, where its files and variables are."""

import base64
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.config.base import locate
from sapwood.config.loading import compose, map_text
from sapwood.config.saving import escaped, secrets_of
from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.net.addresses import APP_KEY_VARIABLE, setting

log = logging.getLogger(__name__)


def pack(
    source: str | Path | Mapping[str, Any], overrides: Sequence[str | Mapping[str, Any]], is_embedded: bool
) -> dict[str, Any]:
    data, source_of = compose(source, overrides)
    model, env = data.get("model"), data.get("env")
    if isinstance(env, dict) and env.get("name") == "task_app" and env.get("api_key") is None:
        env["api_key"] = setting(APP_KEY_VARIABLE)
    name = model.get("name") if isinstance(model, dict) else None
    is_theirs = not is_embedded and isinstance(name, str) and not locate(name).is_dir()  # perhaps a folder over there
    if is_theirs:
        del data["model"]["name"]
    if not is_embedded and data.pop("output_dir", None):
        log.warning("output_dir is dropped, because the service chooses a job's folder.", extra={"label": "note"})
    config = Config.parse(data, source_of)

    given = config.model_dump(mode="json", exclude_unset=True)
    if is_theirs:
        given["model"]["name"] = name
    body = {"config": map_text(given, lambda _, text: escaped(text)), "secret_keys": list(secrets_of(config))}
    if not is_embedded and Path(path := str(config.env.options.get("path"))).is_absolute():
        try:
            body["data"] = {"name": Path(path).name, "base64": base64.b64encode(Path(path).read_bytes()).decode()}
        except OSError as error:
            raise InputError(f"can't read {path}: {error.strerror}") from None
    return body
