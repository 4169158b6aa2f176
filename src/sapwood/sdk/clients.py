"""`RLJob` and `InferenceClient`: train on a service, and chat with the result."""

import base64
import logging
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from sapwood.config.base import locate
from sapwood.config.choice import env_traits
from sapwood.config.interpolation import escaped
from sapwood.config.loading import compose, map_text
from sapwood.config.saving import secrets_of
from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.net.client import HttpReply, UnreachableError
from sapwood.net.keys import APP_KEY_VARIABLE, setting
from sapwood.runs.reports import JobStatus
from sapwood.sdk.connection import Connection, Json
from sapwood.text.data.sources import is_sharded

JOBS_ROUTE = "/api/rl/jobs"
FINISHED = ("succeeded", "failed", "cancelled")
OUTAGE_SECONDS = 120.0
"""How long polling waits for a service that has stopped answering, as during a restart."""


class RLJob:
    """Made by `from_config` or `from_job_id`. With no `backend_url` or `SAPWOOD_URL`, the service is embedded."""

    def __init__(self, connection: Connection, job_id: str | None = None, submission: Json | None = None) -> None:
        self.job_id = job_id
        self._connection, self._submission = connection, submission
        self._idempotency_key = uuid.uuid4().hex

    @classmethod
    def from_config(
        cls,
        config_path: str | Path | Mapping[str, Any],
        backend_url: str | None = None,
        api_key: str | None = None,
        *,
        task_app_url: str | None = None,
        task_app_api_key: str | None = None,
        overrides: Mapping[str, Any] | Sequence[str] | None = None,
        task_url_override: str | None = None,
    ) -> Self:
        """`overrides` maps dotted keys to values, or lists `key=value` as on the command line.

        `task_url_override` is the name that Synth's scripts use for `task_app_url`.
        """
        if task_app_url is None:
            task_app_url = task_url_override
        elif task_url_override not in (None, task_app_url):
            raise InputError("task_app_url and task_url_override both set the task app's URL. Give only one.")
        connection = Connection.to(backend_url, api_key)
        app = {"env.url": task_app_url, "env.api_key": task_app_api_key}
        changes = [overrides] if isinstance(overrides, Mapping | str) else list(overrides or ())
        app_changes = {key: escaped(value) for key, value in app.items() if value is not None}
        return cls(connection, submission=_submission(config_path, [*changes, app_changes], connection.url is None))

    @classmethod
    def from_job_id(cls, job_id: str, backend_url: str | None = None, api_key: str | None = None) -> Self:
        return cls(Connection.to(backend_url, api_key), job_id)

    def submit(self) -> str:
        """Submits the job and returns its id. The service checks any task app first. A repeat makes no second job."""
        if self.job_id is None:
            headers = {"Idempotency-Key": self._idempotency_key}
            accepted = self._connection.request("POST", JOBS_ROUTE, json=self._submission, headers=headers)
            self.job_id = str(accepted.json["job_id"])
        return self.job_id

    def get_status(self) -> JobStatus:
        return self._request("GET").json

    def get_metrics(self) -> Json:
        """`steps` has the lines of `metrics.jsonl`, and `evaluations` the held-out scores."""
        return self._request("GET", "/metrics").json

    def get_events(self, after: int = 0) -> list[Json]:
        return self._request("GET", "/events", params={"after": after}).json["events"]

    def get_logs(self) -> str:
        content = b""
        while more := self._request("GET", "/logs", params={"offset": len(content)}, is_text=True).content:
            content += more
        return content.decode(errors="replace")

    def cancel(self) -> JobStatus:
        """Cancels the job, and returns its status once its process has exited."""
        return self._request("POST", "/cancel").json

    def resume(self, task_app_url: str | None = None, task_app_api_key: str | None = None) -> JobStatus:
        """Continues an interrupted, failed or cancelled job. Give `task_app_url` if its app has moved."""
        key = task_app_api_key or (task_app_url and setting(APP_KEY_VARIABLE)) or ""
        return self._request("POST", "/resume", json={"task_app_url": task_app_url, "task_app_api_key": key}).json

    def poll_until_complete(
        self,
        timeout: float | None = None,
        interval: float = 2.0,
        on_status: Callable[[JobStatus], object] | None = None,
    ) -> JobStatus:
        """Returns the final status, resuming the job if interrupted. On `timeout` it raises; the job keeps running."""
        began = answered = time.monotonic()
        while True:
            try:
                status = self.get_status()
                status = self.resume() if status["status"] == "interrupted" else status
            except UnreachableError:
                if self._connection.url is None or time.monotonic() - answered > OUTAGE_SECONDS:
                    raise
            else:
                answered = time.monotonic()
                if on_status:
                    on_status(status)
                if status["status"] in FINISHED:
                    return status
            left = interval if timeout is None else began + timeout - time.monotonic()
            if timeout is not None and left <= 0:
                raise TimeoutError(f"{self.job_id} has not finished after {timeout:g} s")
            time.sleep(min(interval, left))

    def _request(
        self, method: str, route: str = "", json: Json | None = None, params: Json | None = None, is_text: bool = False
    ) -> HttpReply:
        if not self.job_id:
            raise InputError("this job has not been submitted")
        path = f"{JOBS_ROUTE}/{quote(self.job_id, safe='')}{route}"
        return self._connection.request(method, path, json, params, is_text=is_text)


log = logging.getLogger(__name__)


def _submission(
    source: str | Path | Mapping[str, Any], overrides: Sequence[str | Mapping[str, Any]], is_embedded: bool
) -> dict[str, Any]:
    """Builds the request body. The config is composed and checked on the client, which has its files and variables."""
    data, source_of = compose(source, overrides)
    model = data.get("model")
    if (variable := env_traits(data).key_variable) and data["env"].get("api_key") is None:
        data["env"]["api_key"] = setting(variable)
    name = model.get("name") if isinstance(model, dict) else None
    is_remote = not is_embedded and isinstance(name, str) and not locate(name).is_dir()  # may be a server's folder
    if is_remote:
        del data["model"]["name"]
    if not is_embedded and data.pop("output_dir", None):
        log.warning("output_dir is dropped, because the service chooses a job's folder.", extra={"label": "note"})
    config = Config.parse(data, source_of)

    given = config.model_dump(mode="json", exclude_unset=True)
    if is_remote:
        given["model"]["name"] = name
    body = {"config": map_text(given, lambda _, text: escaped(text)), "secret_keys": list(secrets_of(config))}
    for field, key in (("data", "path"), ("test_data", "test_path")):
        if not is_embedded and Path(path := str(config.env.options.get(key))).is_absolute():
            body[field] = _upload(key, path)
    return body


def _upload(key: str, path: str) -> dict[str, str]:
    if is_sharded(path):
        raise InputError(f"env.{key} is a folder or a glob ({path}), and a job uploads one file. Join the shards.")
    try:
        return {"name": Path(path).name, "base64": base64.b64encode(Path(path).read_bytes()).decode()}
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None


class InferenceClient:
    """With no `base_url` or `SAPWOOD_URL`, the service is embedded."""

    def __init__(self, api_key: str | None = None, base_url: str | None = None) -> None:
        self._connection = Connection.to(base_url, api_key)

    async def create_chat_completion(
        self, model: str, messages: Sequence[Mapping[str, Any]], **options: Any
    ) -> dict[str, Any]:
        """`options` are the other keys of OpenAI's request."""
        if options.get("stream"):
            raise InputError("InferenceClient returns whole replies. To stream, use the openai package.")
        if not model:  # a failed job's model_id is None, and the service would answer with its base model
            raise InputError(f"model must be a model's name or a job's model_id, not {model!r}")
        body = {"model": model, "messages": list(messages), **options}
        return self._connection.checked(await self._connection.http.request("POST", "/v1/chat/completions", body)).json
