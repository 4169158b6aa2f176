"""A fingerprint of the user's own code, so that a run can tell that its reward or environment was edited."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any


def source_digest(entry: Callable[..., Any]) -> str | None:
    """A hash of the file that defines `entry`, and of the user's files that it imports. None for Sapwood's own code.

    Comments, layout, a script's `__main__` block and the place of the files don't count.
    """
    entry = inspect.unwrap(entry.func if isinstance(entry, partial) else entry)
    defined = entry if inspect.isroutine(entry) or inspect.isclass(entry) else type(entry)
    name = defined.__module__ or ""
    if name.partition(".")[0] == "sapwood":
        return None
    module, texts = sys.modules.get(name), list[str]()
    if file := getattr(module, "__file__", None):
        texts += _sources(Path(file), getattr(module, "__package__", None) or "")
    if not file or name == "__main__":  # in a notebook, or perhaps inside the `__main__` block
        with suppress(OSError, TypeError, SyntaxError):
            texts.append(ast.unparse(ast.parse(f"if True:\n {inspect.getsource(defined)}")))
    return _hashed(texts)


def file_digest(file: Path) -> str:
    """The `source_digest` of anything defined in a file that is in no package. The file is not run."""
    return _hashed(_sources(file, ""))


def _hashed(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(sorted(texts)).encode(errors="replace")).hexdigest()


def _sources(file: Path, package: str) -> Iterator[str]:
    """The code of `file`, and of what it imports from its own package, or else from its own folder."""
    root = file.parents[package.count(".") + 1] if package else file.parent
    own = root / package.partition(".")[0] if package or root.name not in ("site-packages", "dist-packages") else file
    pending, seen = [file], {file}
    while pending:
        try:
            tree = ast.parse((path := pending.pop()).read_bytes())
        except (OSError, SyntaxError, ValueError):  # a compiled module, or a file that is being edited
            continue
        tree.body = [x for x in tree.body if not (isinstance(x, ast.If) and "'__main__'" in ast.unparse(x.test))]
        yield ast.unparse(tree)
        found = {other for other in _imported(tree, path, root) if other.is_relative_to(own) and other.is_file()}
        pending += found - seen
        seen |= found


def _imported(tree: ast.Module, path: Path, root: Path) -> Iterator[Path]:
    """Every file under `root` that an import statement in `tree` could name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = path.parents[min(level, len(path.parents)) - 1] if level else root
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    place /= part
                    yield from (place.with_suffix(".py"), place / "__init__.py")
