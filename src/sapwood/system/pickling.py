"""Pickles the user's code for another process."""

import io
from functools import lru_cache
from typing import Any

import cloudpickle


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """cloudpickle sends a cached function by name, and a script's or a notebook's can't be imported."""
        if isinstance(value, _CACHED) and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


_CACHED: Any = type(lru_cache(_cached))


def pickle_code(value: Any) -> bytes:
    CodePickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
