"""How every view of a run writes a figure, and a list of names."""

from collections.abc import Sequence


def number(value: float | None, low: float | None = None, high: float | None = None) -> str:
    interval = "" if low is None or high is None else f" ({low:z.2f} to {high:z.2f})"
    return "none" if value is None else f"{value:z.3f}{interval}"


def listed(names: Sequence[str]) -> str:
    names = [*names[:4], f"{len(names) - 4} more"] if len(names) > 5 else names
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.{1 if size >= 1e9 else 2}f} GB"
