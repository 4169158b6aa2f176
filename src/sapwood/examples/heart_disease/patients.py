"""Reads the Cleveland heart-disease table, in UCI's form or the TensorFlow tutorials', and puts a patient in words."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from sapwood.core.errors import InputError
from sapwood.system.files import read_text
from sapwood.text.data.csv_reader import read_table
from sapwood.text.data.readers import read_rows
from sapwood.text.data.sources import HUB_PREFIX, data_suffix

HUB_DATA = f"{HUB_PREFIX}buio/heart-disease"
TEST_SHARE = 0.25
_FEATURES: dict[str, tuple[str, dict[int, str] | None]] = {
    "age": ("age {}", None),
    "sex": ("{} patient", {0: "female", 1: "male"}),
    "cp": ("{} pain", {1: "typical", 2: "atypical", 3: "other", 4: "silent"}),
    "trestbps": ("pressure {}", None),
    "chol": ("cholesterol {}", None),
    "fbs": ("{} sugar", {0: "normal", 1: "high"}),
    "restecg": ("{} ECG", {0: "normal", 1: "abnormal", 2: "hypertrophic"}),
    "thalach": ("peak pulse {}", None),
    "exang": ("{} angina", {0: "no", 1: "exercise"}),
    "oldpeak": ("ST drop {}", None),
    "slope": ("{} slope", {1: "rising", 2: "flat", 3: "falling"}),
    "ca": ("{} vessels", {0: "clear", 1: "one blocked", 2: "two blocked", 3: "three blocked"}),
    "thal": ("{} scan", {3: "normal", 6: "fixed defect", 7: "reversible defect"}),
}
"""Each column's phrase, and the words for its codes. They are short because step time grows with tokens."""
_THAL_CODES = {"normal": 3, "fixed": 6, "reversible": 7}
_LABELS = ("target", "num")


@dataclass(frozen=True)
class Patient:
    features: Mapping[str, float | None]
    """In UCI's coding. None is a value that is missing, or that the coding doesn't have."""
    has_disease: bool

    def describe(self) -> str:
        def word(value: float | None, words: dict[int, str] | None) -> str:
            return "unknown" if value is None else words[int(value)] if words else f"{value:g}"

        return ", ".join(phrase.format(word(self.features[name], words)) for name, (phrase, words) in _FEATURES.items())


def read_patients(source: str | Path | None = None) -> list[Patient]:
    """A label above 0 is disease. Of rows with the same measurements only the first is kept, so none can leak."""
    source = str(source or HUB_DATA)
    patients: dict[tuple[float | None, ...], Patient] = {}
    for place, row in _rows(source):
        try:
            patient = _patient(row)
        except InputError as error:
            raise InputError(f"{source}, {place}: {error}") from None
        measurements = ("age", "sex", "trestbps", "chol", "thalach", "oldpeak")
        patients.setdefault(tuple(patient.features[name] for name in measurements), patient)
    ill = sum(patient.has_disease for patient in patients.values())
    if min(ill, len(patients) - ill) < 2:
        raise InputError(f"{source} needs two patients of each class, and {ill} of its {len(patients)} have disease")
    return list(patients.values())


def split(patients: list[Patient], seed: int) -> tuple[list[Patient], list[Patient]]:
    """A stratified split into training and test patients."""
    training, test, rng = list[Patient](), list[Patient](), Random(seed)
    for label in (False, True):
        alike = [patient for patient in patients if patient.has_disease == label]
        rng.shuffle(alike)
        count = math.ceil(TEST_SHARE * len(alike))
        test, training = test + alike[:count], training + alike[count:]
    return training, test


def _rows(source: str) -> Iterable[tuple[str, Mapping[str, Any]]]:
    needed = [*([name] for name in _FEATURES), _LABELS]
    if source.startswith(HUB_PREFIX) or data_suffix(source) not in (None, ".csv", ".tsv", ".txt"):
        try:
            return list(read_rows(source, needed, "utf-8", "train"))
        except InputError as error:
            raise InputError(f"{error}\nA copy of the table can be given with --data FILE.") from None
    text = read_text(Path(source))
    if "age" in text.casefold():
        return read_table([text], source, needed)
    numbered = enumerate(text.split("\n"), start=1)
    lines = [(number, re.split("[,;\t]", line.strip().removesuffix(","))) for number, line in numbered if line.strip()]
    for number, cells in lines:
        if len(cells) != len(needed):
            raise InputError(f"{source}, line {number}: a row of UCI's has 14 values between commas, not {len(cells)}")
    return [(f"line {number}", dict(zip([*_FEATURES, "num"], cells, strict=True))) for number, cells in lines]


def _patient(row: Mapping[str, Any]) -> Patient:
    features = {}
    for name, (_, words) in _FEATURES.items():
        value = _number(row, name)
        features[name] = value if words is None or value in words else None
    label = _number(row, "target" if "target" in row else "num")
    if label is None:
        raise InputError("the label is missing")
    return Patient(features, label > 0)


def _number(row: Mapping[str, Any], name: str) -> float | None:
    if name not in row:
        raise InputError(f"there is no column {name}")
    text = "" if row[name] is None else str(row[name]).strip().strip('"').casefold()
    try:
        code = _THAL_CODES.get(text, text) if name == "thal" else text
        value = math.nan if text in ("", "?", "na", "n/a") else float(code)
    except ValueError:
        raise InputError(f"{name} should be a number, not {row[name]!r}") from None
    return value if math.isfinite(value) else None
