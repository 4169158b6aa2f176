"""`CodeBundle`: the user's code and data files, for workers on machines that don't have them."""

import hashlib
import os
import site
import sys
import sysconfig
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sapwood.core.errors import InputError


@dataclass(frozen=True)
class CodeBundle:
    files: dict[Path, bytes]
    search_path: list[str]

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "CodeBundle":
        """Bundles `paths`, the `.py` files beside any `.py` among them, and the user's own imported modules."""
        wanted = set(_own_modules())
        for path in paths:
            if not path.exists():
                raise InputError(f"there is no {path} to send to the workers")
            wanted |= {path, *path.rglob("*"), *(path.parent.glob("*.py") if path.suffix == ".py" else ())}
        files = sorted(path for path in wanted if path.is_file() and "__pycache__" not in path.parts)
        return cls({path: path.read_bytes() for path in files}, [os.path.abspath(entry) for entry in sys.path])

    def unwrap(self) -> Path:
        """Unpacks the files, and returns the root of their paths: `/` if identical files are already here."""
        differing = [path for path, x in self.files.items() if not os.access(path, os.R_OK) or path.read_bytes() != x]
        digest = hashlib.sha256(repr({path: hashlib.sha256(x).hexdigest() for path, x in self.files.items()}).encode())
        root = Path(_session_dir(), f"sapwood-{digest.hexdigest()[:16]}") if differing else Path("/")
        for path, content in self.files.items():
            if not (copy := root / path.relative_to("/")).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                (partial := copy.with_name(uuid.uuid4().hex)).write_bytes(content)  # other workers write it too
                partial.replace(copy)
        # Copies shadow only code that differs here. Identical code stays in place, as it may need unsent files.
        stale = [
            entry for entry in self.search_path if any(p.suffix == ".py" and p.is_relative_to(entry) for p in differing)
        ]
        found = [*(str(root / entry.lstrip("/")) for entry in stale), *self.search_path, *sys.path]
        sys.path[:] = filter(os.path.exists, dict.fromkeys(found))
        return root


def _session_dir() -> str:
    """Ray's temporary folder for this session. The node's operator cleans it up."""
    import ray

    return ray._private.worker._global_node.get_session_dir_path()


def _own_modules() -> Iterable[Path]:
    package = Path(__file__).parents[2]
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), package]
    folders = tuple(os.path.join(str(folder), "") for folder in installed)
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and os.path.isabs(file) and not file.startswith(folders):
            yield Path(file)
