"""Whether two LaTeX answers have the same value. math-verify decides, once its absolute tolerances are taken away.

Left alone, it rounds decimals to six places and takes any difference under 1e-15 as none.
"""

import logging
import re
import threading
from decimal import Context, Decimal
from typing import Any

from sapwood.system.extras import import_extra

VERIFY_SECONDS = 5
ROUNDED_DIGITS = 6
"""A decimal with this many significant digits may stand for a value that rounds to it. A shorter one is exact."""
_SPARE_DIGITS = 50
_PRECISE = Context(prec=_SPARE_DIGITS)
Digits = tuple[int, ...]


def have_same_value(gold: str, given: str) -> bool:
    library = import_extra("math_verify", "rewards")
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    seconds = VERIFY_SECONDS if threading.current_thread() is threading.main_thread() else None  # timeouts use signals
    golds, givens = (
        library.parse(f"${side}$", [library.LatexExtractionConfig()], parsing_timeout=seconds) for side in (gold, given)
    )

    def compare(a: Any, b: Any) -> bool:
        if a == b != "":  # without working out a tower of powers
            return True
        in_a, in_b = _constants(a), _constants(b)
        digits = _SPARE_DIGITS + max(map(_orders_of_magnitude, in_a + in_b), default=0)
        a, b = _exact(a, in_b, _significant_digits(gold)), _exact(b, in_a, _significant_digits(given))
        return bool(library.verify(a, b, numeric_precision=digits, timeout_seconds=None))

    timed = library.utils.timeout(seconds)(compare)
    try:
        return any(timed(a, b) for a in golds for b in givens if isinstance(a, str) == isinstance(b, str))
    except (Exception, library.errors.TimeoutException):  # SymPy raises many types on what a model may write
        return False


def _parts(expression: Any) -> list[Any]:
    """A set's members come in the order written, since it may be compared with a tuple."""
    if getattr(expression, "is_Matrix", False) and hasattr(expression, "flat"):
        return expression.flat()
    return list(getattr(expression, "_unsorted_args", getattr(expression, "args", ())))


def _constants(expression: Any) -> list[Any]:
    """Every part that has no variable in it, at any depth."""
    own = [expression] if getattr(expression, "is_number", False) else []
    return own + [constant for part in _parts(expression) for constant in _constants(part)]


def _orders_of_magnitude(constant: Any) -> int:
    """How far from 1 it is, either way, and so how many more digits a comparison needs."""
    size = abs(constant.doit().evalf(3))
    return abs(Decimal(str(size)).adjusted()) if size.is_Float else 0


def _significant_digits(text: str) -> dict[Digits, int]:
    """How many each decimal was written with, by its digits without the trailing zeros, which SymPy drops."""
    decimals = map(Decimal, re.findall(r"[0-9]*\.[0-9]+", text))
    return {x.normalize(_PRECISE).as_tuple().digits: len(x.as_tuple().digits) for x in decimals}


def _exact(expression: Any, others: list[Any], significant: dict[Digits, int]) -> Any:
    """With each decimal replaced by the one of `others` that it is a rounding of, or else by its own fraction."""
    sympy = import_extra("sympy", "rewards")
    if isinstance(expression, str) or not expression.has(sympy.Float):
        return expression
    if isinstance(expression, sympy.MatrixBase):
        return expression.applyfunc(lambda entry: _exact(entry, others, significant))
    if expression.is_Float:
        own = sympy.Rational(str(expression))
    else:
        own = expression.func(*(_exact(part, others, significant) for part in _parts(expression)))
    if not expression.is_number or not (value := own.doit()).is_Rational:
        return own
    decimal = _PRECISE.divide(value.p, value.q).normalize(_PRECISE)
    digits = decimal.as_tuple().digits
    if (count := significant.get(digits, len(digits))) < ROUNDED_DIGITS or value.is_Integer:
        return own
    half_unit = sympy.Rational(10) ** (decimal.adjusted() + 1 - count) / 2
    exact = (other for other in others if not other.has(sympy.Float) and other.doit().is_finite)
    return next((other for other in exact if abs((other.doit() - value).evalf(_SPARE_DIGITS)) < half_unit), own)
