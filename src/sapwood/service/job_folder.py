"""A job's own files: its config, its uploaded data, its secrets and its log. Its run folder is usually here too."""

import json
import mmap
from collections.abc import Collection
from pathlib import Path

from sapwood.config.interpolation import escaped
from sapwood.config.loading import compose, map_text
from sapwood.config.saving import saved_form, secrets_of, texts_of
from sapwood.config.schema import Config
from sapwood.config.syntax import read_config_file, to_yaml
from sapwood.config.upgrade import read_saved_config, values_before_keys
from sapwood.core.errors import InputError
from sapwood.core.registry import ENVS
from sapwood.runs.run_folder import Run
from sapwood.system.files import flush_to_disk, write_atomically
from sapwood.system.secrets import MAX_LENGTH, MIN_LENGTH, secret_variables
from sapwood.text.envs.dataset import AUTO


class JobFolder:
    def __init__(self, data_dir: Path, job_id: str) -> None:
        self.path = data_dir / "jobs" / job_id
        self.log_path = self.path / "log.txt"
        self.lock_path = self.path / ".lock"
        """The job's process holds this lock while it lives, which may be longer than the service that started it."""
        self._config_path = self.path / "config.yaml"
        self._secrets_path = self.path / "secrets.json"

    def write(self, config: Config, secret_keys: Collection[str]) -> None:
        """Writes the config, and its secrets to a private file: a restart needs them, and nothing else may see them."""
        texts = texts_of(config.model_dump(mode="json"))
        paths = sorted(secrets_of(config).keys() | (texts.keys() & set(secret_keys)))
        names = {path: f"SAPWOOD_JOB_{number}_SECRET" for number, path in enumerate(paths)}
        write_atomically(self._secrets_path, json.dumps({names[path]: texts[path] for path in paths}), mode=0o600)
        public = map_text(saved_form(config), lambda path, text: _reference(names[path]) if path in names else text)
        write_atomically(self._config_path, to_yaml(public))
        for folder in (self.path, self.path.parent):
            flush_to_disk(folder)

    def with_app(self, url: str, key: str) -> tuple[Config, set[str]]:
        """The arguments of `write` that point the job at another task app, which never gets the old app's key."""
        saved = read_saved_config(self._config_path)
        if not ENVS.builtin_traits(saved["env"]["name"]).key_variable:
            raise InputError("this job has no task app")
        saved["env"] |= {"url": escaped(url), "api_key": escaped(key)}
        values = {_reference(name): escaped(text) for name, text in self.secrets().items()}
        config = Config.parse(compose(map_text(saved, lambda _, text: values.get(text, text)))[0])
        return config, {path for path, text in texts_of(saved).items() if text in values}

    def secrets(self) -> dict[str, str]:
        """The job's secrets, as the environment variables that its config refers to."""
        return json.loads(self._secrets_path.read_text()) if self._secrets_path.exists() else {}

    def delete_secrets(self) -> None:
        self._secrets_path.unlink(missing_ok=True)

    def read_log(self, offset: int, size: int) -> bytes:
        """A part of the log, with its secrets masked, even one that the part's edge cuts through."""
        if not self.log_path.exists() or offset >= self.log_path.stat().st_size:
            return b""
        with self.log_path.open("rb") as file:
            file.seek(offset - (margin := min(offset, MAX_LENGTH)))
            self._mask(part := bytearray(file.read(margin + size + MAX_LENGTH)))
        return bytes(part[margin : margin + size])

    def mask_log(self) -> None:
        """For when the job's process has ended. It masks what it prints, but not what native code or a child does."""
        if self.log_path.exists() and self.log_path.stat().st_size:
            with self.log_path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
                self._mask(content)

    def _mask(self, content: bytearray | mmap.mmap) -> None:
        """Keeps the length, since clients read the log by offset."""
        secrets = {x.encode(errors="replace") for x in (*self.secrets().values(), *secret_variables())}
        for secret in sorted(secrets, key=len, reverse=True):
            start = -1
            while len(secret) >= MIN_LENGTH and (start := content.find(secret, start + 1)) >= 0:
                content[start : start + len(secret)] = b"*" * len(secret)

    def prepare_command(self, run: Run) -> list[str]:
        """The arguments of `sapwood` that start or continue the job."""
        if not run.exists():
            # If an earlier release queued the job, it must start as it would later be resumed.
            lacking = values_before_keys(read_config_file(self._config_path))
            overrides = (f"{section}={json.dumps(keys)}" for section, keys in lacking.items())
            return ["train", str(self._config_path), *overrides, f"output_dir={escaped(str(run.folder))}"]
        with run.locked():  # the run's own copy may lack a secret, or name an app that has since moved
            write_atomically(run.config_path, self._config_with_choices_of(run))
        return ["resume", str(run.folder)]

    def _config_with_choices_of(self, run: Run) -> str | bytes:
        """The job's config. If it has `env.choices: auto`, only the run has the list."""
        own = read_config_file(self._config_path)
        if own["env"].get("choices") != AUTO:
            return self._config_path.read_bytes()
        own["env"]["choices"] = read_config_file(run.config_path)["env"]["choices"]
        return to_yaml(json.loads(json.dumps(own)))  # the reader's numbers are subclasses, which YAML can't write


def _reference(variable: str) -> str:
    return f"${{oc.env:{variable}}}"
