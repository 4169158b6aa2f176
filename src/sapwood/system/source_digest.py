"""A fingerprint of the user's own code, so that a run can tell that its reward or environment was edited."""

import ast
import hashlib
import inspect
import symtable
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any


def source_digest(entry: Callable[..., Any]) -> str | None:
    """A hash of the file that defines `entry`, and of the user's files that it imports. None for Sapwood's own code.

    Comments, layout, a `__main__` block and the place of the files don't count. Of the running script, which also
    holds the settings and the call that trains, only what is tied to `entry` counts.
    """
    entry = inspect.unwrap(entry.func if isinstance(entry, partial) else entry)
    defined = entry if inspect.isroutine(entry) or inspect.isclass(entry) else type(entry)
    name = defined.__module__ or ""
    if name.partition(".")[0] == "sapwood":
        return None
    module, texts = sys.modules.get(name), list[str]()
    if file := getattr(module, "__file__", None):
        tied_to = defined.__qualname__.partition(".")[0] if name == "__main__" else None
        texts += _sources(Path(file), getattr(module, "__package__", None) or "", tied_to)
    if not file or name == "__main__":  # in a notebook, or perhaps inside the `__main__` block
        with suppress(OSError, TypeError, SyntaxError):
            texts.append(ast.unparse(ast.parse(f"if True:\n {inspect.getsource(defined)}")))
    return _hashed(texts)


def file_digest(file: Path) -> str:
    """The `source_digest` of anything defined in a file that is in no package. The file is not run."""
    return _hashed(_sources(file, ""))


def _hashed(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(sorted(texts)).encode(errors="replace")).hexdigest()


def _sources(file: Path, package: str, tied_to: str | None = None) -> Iterator[str]:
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
        if tied_to and path == file:
            tree.body = _tied_statements(tree, tied_to, lambda x: any(map(Path.is_file, _imported(x, file, root))))
        yield ast.unparse(tree)
        found = {other for other in _imported(tree, path, root) if other.is_relative_to(own) and other.is_file()}
        pending += found - seen
        seen |= found


def _tied_statements(tree: ast.Module, name: str, is_own: Callable[[ast.stmt], bool]) -> list[ast.stmt]:
    """The statements that share a global with the definition of `name`, or with one that does. All, if it has none.

    The name of a library ties nothing together, and its import is left out.
    """
    body = [x for x in tree.body if not isinstance(x, ast.Import | ast.ImportFrom) or is_own(x)]
    try:
        symbols = [list(_globals(symtable.symtable(ast.unparse(x), "script", "exec"))) for x in body]
    except SyntaxError:  # the file is being edited
        return tree.body
    defined = {each.get_name() for found in symbols for each in found if each.is_assigned() or each.is_imported()}
    stars = [x for x in body if isinstance(x, ast.ImportFrom) and x.names[0].name == "*"]
    if name not in defined or stars:
        return tree.body
    names, tied = [{each.get_name() for each in found} & defined for found in symbols], {name}
    while (wider := tied.union(*(x for x in names if x & tied))) != tied:
        tied = wider
    return [statement for statement, own in zip(body, names, strict=True) if own & tied]


def _globals(scope: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (symbol for symbol in scope.get_symbols() if symbol.is_global())
    for inner in scope.get_children():
        yield from _globals(inner)


def _imported(tree: ast.AST, path: Path, root: Path) -> Iterator[Path]:
    """Every file under `root` that an import statement in `tree` could name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = path.parents[min(level, len(path.parents)) - 1] if level else root
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    place /= part
                    yield from (place.with_suffix(".py"), place / "__init__.py")
