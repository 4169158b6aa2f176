"""Optional dependencies. A missing one raises a one-line error with the command that installs it."""

import importlib
import importlib.util
from typing import Any

from sapwood.core.errors import InputError


def require_extra(module: str, extra: str) -> None:
    """Checks that `module` is installed, without the cost of importing it."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise InputError(f'this needs {package}. Run: pip install "sapwood[{extra}]"')


def import_extra(module: str, extra: str) -> Any:
    require_extra(module, extra)
    return importlib.import_module(module)
