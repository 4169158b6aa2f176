"""A confusion matrix and the results by class, as tables of text that fit a given width."""

from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len

from sapwood.runs.classes import ClassResult, Confusion
from sapwood.runs.excerpts import Block, Table, shortened

MAX_CLASSES = 12
"""With more, only the worst are listed, and the commonest mistakes take the place of the matrix."""
MISTAKES = 8
_GAP, _MIN_NAME, _UNDER = 2, 12, "  ↳ "


def class_tables(after: Confusion, before: Confusion | None, width: int) -> Iterator[Block]:
    results = after.results
    answers = [result for result in results if result.tasks]
    which = f"The {MAX_CLASSES} worst of {len(answers)} classes" if len(answers) > MAX_CLASSES else "Each class"
    left_out = f" Tasks whose answer is none of the choices are left out: {after.left_out}." * bool(after.left_out)
    yield f"{which}, lowest recall first{' (before → after)' * bool(before)}.{left_out}"
    yield _by_class(answers[:MAX_CLASSES], before, width)
    if not after.mistakes:
        return
    if len(results) <= MAX_CLASSES and (matrix := _matrix(after, results, width)):
        yield "Confusion matrix: a row for each answer, and a column for each reply."
        yield matrix
    else:
        yield f"The commonest mistakes, of {sum(count for *_, count in after.mistakes)} in all."
        yield _mistakes(after, width)


def share(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"


def _by_class(results: Sequence[ClassResult], before: Confusion | None, width: int) -> Table:
    """Where two names don't fit side by side, what a class is mistaken for goes on a line under it."""
    earlier = {result.name: result for result in before.results} if before else {}
    figures = [["tasks", "recall", "precision"]]
    for result in results:
        ends = [earlier.get(result.name), result] if before else [result]
        recall = " → ".join(share(x.recall if x else None) for x in ends)
        precision = " → ".join(share(x.precision if x else None) for x in ends)
        figures.append([str(result.tasks), recall, precision])

    def names(room: int) -> list[str]:
        return _fitted([result.name for result in results], room)

    def mistakes(room: int) -> list[str]:
        others, counts = zip(*(result.mistaken_for or ("", 0) for result in results), strict=True)
        fitted = _fitted(others, room - len(f" ({max(counts)})"))
        return [f"{other} ({count})" if count else "" for other, count in zip(fitted, counts, strict=True)]

    rows = zip(["Class", *names(width)], figures, ["most mistaken for", *mistakes(width)], strict=True)
    if _width(table := [[name, *own, other] for name, own, other in rows]) <= width:
        return table
    room = width - _width(figures) - _GAP
    rows = zip(["Class", *names(room)], figures, ["most mistaken for", *mistakes(room - len(_UNDER))], strict=True)
    return [[f"{name}\n{_UNDER}{other}" if other else name, *own] for name, own, other in rows]


def _matrix(confusion: Confusion, results: Sequence[ClassResult], width: int) -> Table | None:
    """The columns have the classes' names if those fit, and otherwise numbers. None if it is too wide even so."""
    counts, names = confusion.counts, [result.name for result in results]
    cells = [[str(counts[answer, reply] or "·") for reply in names] for answer in names]
    whole = [shortened(name, width) for name in names]
    table = [["", *whole], *([name, *row] for name, row, x in zip(whole, cells, results, strict=True) if x.tasks)]
    if _width(table) <= width:
        return table
    numbers = [str(number) for number in range(1, len(names) + 1)]
    if (room := width - _width([numbers, *cells]) - _GAP - 3) < _MIN_NAME:
        return None
    rows = zip(numbers, _fitted(names, room), cells, strict=True)
    return [["", *numbers], *([f"{number:>2} {name}", *row] for number, name, row in rows)]


def _mistakes(confusion: Confusion, width: int) -> Table:
    answers, replies, counts = zip(*confusion.mistakes[:MISTAKES], strict=True)
    room = width - len("times") - 2 * _GAP
    left = _fitted(answers, max(room // 2, room - _widest(replies)))
    rows = zip(left, _fitted(replies, room - _widest(["Answer", *left])), map(str, counts), strict=True)
    return [["Answer", "reply", "times"], *map(list, rows)]


def _width(table: Table) -> int:
    return sum(_widest(column) + _GAP for column in zip(*table, strict=True)) - _GAP


def _widest(texts: Iterable[str]) -> int:
    return max(map(cell_len, texts))


def _fitted(names: Sequence[str], width: int) -> list[str]:
    """Names that would look the same when shortened are left whole, to be wrapped."""
    short = {name: shortened(name, max(width, _MIN_NAME)) for name in names}
    forms = list(short.values())
    return [short[name] if forms.count(short[name]) == 1 else shortened(name, 10 * width) for name in names]
