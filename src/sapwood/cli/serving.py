"""The commands that start a server: `serve`, `ui` and `task-app`."""

import socket
from pathlib import Path
from typing import Annotated

import typer

from sapwood.core.errors import InputError

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(help="0 picks a free port.")]


def serve(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    data_dir: Annotated[Path | None, typer.Option(help="By default SAPWOOD_DATA_DIR, or your data folder.")] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A base model or an export to offer. Repeat it for more.")
    ] = None,
    allow_code: Annotated[bool, typer.Option("--allow-code", help="Let jobs import code, and so read files.")] = False,
    allow_files: Annotated[
        bool, typer.Option("--allow-files", help="Let jobs use this machine's files, and its hub and W&B accounts.")
    ] = False,
    allow_env: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A variable that jobs may read.")] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="A host that jobs' URLs may name, or * for any.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="How many jobs run at once.")] = 1,
    max_queued_jobs: Annotated[int, typer.Option(min=0, help="How many jobs may wait in the queue.")] = 64,
    max_upload_mb: Annotated[float, typer.Option(min=0, max=1e4, help="The largest data file of a job.")] = 64.0,
    max_job_hours: Annotated[float, typer.Option(min=0, help="How long a job may run before it is stopped.")] = 168.0,
    max_job_memory_gb: Annotated[
        float | None, typer.Option(min=0, help="The memory of a job's processes. By default 90% of the machine's.")
    ] = None,
    max_job_size: Annotated[
        list[str] | None, typer.Option(metavar="KEY=N", help="Changes the limit on one of a job's sizes.")
    ] = None,
    max_connections: Annotated[int, typer.Option(min=1, help="How many connections may be open.")] = 4096,
    max_samples: Annotated[int, typer.Option(min=1, help="How many completions may run or wait.")] = 256,
    max_prompt_tokens: Annotated[int, typer.Option(min=1, help="The longest prompt.")] = 8192,
    kv_cache_gb: Annotated[
        str, typer.Option(metavar="GB", help="Each loaded base model's model.kv_cache_gb.")
    ] = "auto",
    image_size: Annotated[int | None, typer.Option(min=1, help="Base models' model.image_size.")] = None,
    max_trainers: Annotated[int, typer.Option(min=0, help="How many models Tinker clients may hold.")] = 32,
    snapshots_gb: Annotated[float, typer.Option(min=0, help="Memory for unnamed Tinker snapshots.")] = 2.0,
    session_seconds: Annotated[float, typer.Option(min=1, help="Idle timeout of a Tinker session.")] = 600.0,
    embedded: Annotated[int | None, typer.Option(hidden=True, help="The socket that a script passes.")] = None,
) -> None:
    """Serve jobs, and OpenAI's and Tinker's APIs. The key is SAPWOOD_API_KEY, or is generated."""
    from sapwood.config.model import ModelConfig
    from sapwood.config.permissions import Permissions
    from sapwood.net.addresses import listen, url_of
    from sapwood.net.keys import checked_key, setting
    from sapwood.sdk import connection
    from sapwood.service import app
    from sapwood.service.job_sizes import parse_limits
    from sapwood.service.models import source_of
    from sapwood.service.settings import Settings
    from sapwood.system.memory import machine_bytes

    folder = (data_dir or connection.default_data_dir()).resolve()
    models = [ModelConfig.parse({"name": name}).name for name in model or [ModelConfig().name]]
    for name in models:  # a damaged export is refused before the greeting
        source_of(name)
    hosts = [name.lower() for name in allow_host or ()]
    permissions = Permissions(models, allow_code, allow_files, allow_env or (), hosts, parse_limits(max_job_size or ()))
    if 0 in (max_job_hours, max_job_memory_gb):
        raise InputError("--max-job-hours and --max-job-memory-gb must be above 0. For no limit, give inf.")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"can't make the data folder {folder}: {error.strerror}") from None
    given_key = checked_key(setting(connection.KEY_VARIABLE), connection.KEY_VARIABLE)
    settings = Settings(
        data_dir=folder,
        key=given_key or str(connection.stored_key(folder, create=True)),
        permissions=permissions if embedded is None else None,
        workers=workers,
        max_queued_jobs=max_queued_jobs,
        max_upload_mb=max_upload_mb,
        max_job_hours=max_job_hours,
        max_job_memory_gb=max_job_memory_gb or 0.9 * machine_bytes() / 1e9,
        max_connections=max_connections,
        max_samples=max_samples,
        max_prompt_tokens=max_prompt_tokens,
        kv_cache_gb=ModelConfig.parse({"kv_cache_gb": kv_cache_gb}).kv_cache_gb,
        image_size=image_size,
        max_trainers=max_trainers,
        snapshots_gb=snapshots_gb,
        session_seconds=session_seconds,
    )
    with listen(host, port) if embedded is None else socket.socket(fileno=embedded) as listener:
        greeting = (
            f"Sapwood is at {url_of(listener)}, with its dashboard at /ui/ and its API docs at /docs.\n"
            f"Key     {connection.KEY_VARIABLE if given_key else f'in {connection.key_path(folder)}'}\n"
            f"Models  {', '.join(models)}\nData    {folder}"
        )
        app.serve(settings, listener, greeting if embedded is None else None)


def ui(
    runs: Annotated[Path, typer.Argument(metavar="[RUNS_DIR]", help="A run, or a folder of runs.")] = Path("runs"),
    host: Annotated[str, typer.Option(help="The address to listen on. Beyond loopback it needs a key.")] = "127.0.0.1",
    port: Port = 8300,
) -> None:
    """Serve the dashboard: live curves, diagnosis, comparisons and episodes."""
    from sapwood.net.addresses import is_loopback, listen, url_of
    from sapwood.net.keys import checked_key, setting
    from sapwood.sdk.connection import KEY_VARIABLE
    from sapwood.service.dashboard import routes

    if not runs.is_dir():
        raise InputError(f"there is no folder {runs}. Give a run folder, or one that holds runs.")
    key = None if is_loopback(host) else checked_key(setting(KEY_VARIABLE), KEY_VARIABLE)
    if not (key or is_loopback(host)):
        raise InputError(f"on {host}, others could read the runs. Set {KEY_VARIABLE}, which is then the password.")
    with listen(host, port) as listener:
        print(f"The dashboard of {runs} is at {url_of(listener)}/ui/", flush=True)
        routes.serve(runs.resolve(), listener, key)


def task_app(
    name: Annotated[str, typer.Argument(metavar="NAME_OR_FILE", help="heartdisease, file.py or file.py:NAME.")],
    host: Host = "127.0.0.1",
    port: Port = 8114,
    data: Annotated[Path | None, typer.Option(help="For heartdisease: a copy of its table.")] = None,
    split_seed: Annotated[int | None, typer.Option(help="For heartdisease: which rows it holds out.")] = None,
) -> None:
    """Serve a task app. Callers must send ENVIRONMENT_API_KEY, if it is set."""
    from sapwood.core.registry import import_reference, import_source
    from sapwood.sdk.task_app import TaskApp

    if name == "heartdisease":
        build_app = import_reference("sapwood.examples.heart_disease.app:build_app")
        return build_app(data, split_seed or 0).run(host, port)
    file, _, variable = name.rpartition(":") if ".py:" in name else (name, "", "")
    if not file.endswith(".py"):
        raise InputError(f"unknown task app {name!r}. The built-in one is heartdisease, and your own is file.py.")
    if data is not None or split_seed is not None:
        raise InputError("--data and --split-seed are only for heartdisease")
    apps = {key: value for key, value in vars(import_source(file)).items() if isinstance(value, TaskApp)}
    chosen = {value for key, value in apps.items() if variable in ("", key)}
    if len(chosen) != 1:
        advice = f"Name one, as {file}:NAME. It has: {', '.join(apps)}." if apps else "It has none at its top level."
        raise InputError(f"{name} must give one TaskApp. {advice}")
    return chosen.pop().run(host, port)
