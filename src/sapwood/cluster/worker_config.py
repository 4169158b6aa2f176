"""`WorkerConfig`: a run's config as its workers get it, with the files, entries and objects that it names."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.cluster.runtime.serialization import pack
from sapwood.config.choice import RewardChoice
from sapwood.config.loading import map_text
from sapwood.config.python_objects import references_in
from sapwood.config.saving import texts_of
from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.core.objects import adopt, object_of
from sapwood.core.registry import REGISTRIES
from sapwood.text.data.image_column import own_image_folder

_SENT = ("env", "reward", "policy", "loop", "control")
"""The config sections whose files are copied to workers. Model and run folders must be on shared storage."""
MAX_BYTES = 2**28
"""The largest file that is copied to workers. A larger one must be on shared storage."""


@dataclass(frozen=True)
class WorkerConfig:
    fields: dict[str, Any]
    files: list[Path]
    entries: list[tuple[str, str, Callable[..., Any]]]
    objects: dict[str, Any]

    @classmethod
    def of(cls, config: Config, reward: RewardChoice | None) -> "WorkerConfig":
        assert config.cluster is not None
        fields = config.model_dump(mode="json", exclude={"log": True, "cluster": {"files"}})
        fields |= {"reward": reward.model_dump(mode="json")} if reward else {}
        if (env := fields["env"]).get("image") and os.path.isabs(test := env.get("test_path") or ""):
            folder = env.get("test_image_folder") or env.get("image_folder")
            env["test_image_folder"] = folder or str(own_image_folder(test))
        if env.get("image") and os.path.isabs(env.get("path", "")):  # the data's copy has no images
            env["image_folder"] = env.get("image_folder") or str(own_image_folder(env["path"]))
        texts = set(texts_of({name: fields.get(name) for name in _SENT}).values())
        named = {path for text in texts if os.path.isabs(path := _file_in(text)) and os.path.isfile(path)}
        files = [Path(path) for path in sorted(named) if os.path.getsize(path) <= MAX_BYTES]
        entries = [
            (kind, name, entry)
            for kind, registry in REGISTRIES.items()
            for name, entry in registry.registered.items()
            # An entry defined in a file that the config names is registered when the worker imports that file.
            if name in texts and not getattr(entry, "__module__", "").startswith("_sapwood_")
        ]
        objects = {reference: _sendable(key, reference) for key, reference in references_in(fields)}
        return cls(fields, [*files, *config.cluster.files], entries, objects)

    def resolve(self, root: Path) -> dict[str, Any]:
        """In a worker: registers the entries, and returns the fields with paths moved to the copies under `root`."""
        adopt(self.objects)
        for kind, name, entry in self.entries:
            REGISTRIES[kind].register(name)(entry)

        def moved(_: str, text: str) -> str:
            is_sent = os.path.isabs(text) and any(Path(_file_in(text)).is_relative_to(path) for path in self.files)
            copy = f"{str(root).rstrip('/')}{text}"
            return copy if is_sent and os.path.exists(_file_in(copy)) else text

        return self.fields | map_text({name: self.fields[name] for name in _SENT if name in self.fields}, moved)

    def config(self, root: Path) -> Config:
        if os.path.isabs(model := self.fields.get("model", {}).get("name") or "") and not os.path.exists(model):
            raise InputError(f"the host {socket.gethostname()} can't see {model}. It must be on shared storage.")
        return Config.parse({name: value for name, value in self.resolve(root).items() if name != "reward"})


def _sendable(key: str, reference: str) -> Any:
    try:
        pack(given := object_of(reference))
    except Exception as error:  # a `__reduce__` may raise anything
        raise InputError(
            f"{key} can't be sent to the cluster's workers ({error}). Put it in a file, and name it as file.py:NAME."
        ) from error
    return given


def _file_in(text: str) -> str:
    source = text.rpartition(":")[0]
    return source if source.endswith(".py") else text
