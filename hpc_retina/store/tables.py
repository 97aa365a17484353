"""A set's columns as a table: filtering them, and writing them for a spreadsheet."""

import hashlib
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from hpc_retina.errors import UserError, suggest
from hpc_retina.store.atomic import atomic_write

SPLITS = ("train", "val", "test")
_TRAIN_SHARE = 0.70
_VAL_SHARE = 0.15


def split_of(patient: str) -> str:
    """The split, 70/15/15, that a hash of the patient's id gives. Letter case does not matter."""
    position = int.from_bytes(hashlib.sha256(patient.casefold().encode()).digest()[:8]) / 2**64
    if position < _TRAIN_SHARE:
        return "train"
    return "val" if position < _TRAIN_SHARE + _VAL_SHARE else "test"


def settle_split(patient: str, official: str | None, val_is_given: bool) -> str:
    """A patient's split. An `official` one is kept, but if it has no val, its train gives one."""
    hashed = split_of(patient)
    if official == "train" and hashed == "val" and not val_is_given:
        return "val"
    return official or hashed


UNKNOWN = -1
PREDICTED = "predicted_"
"""The prefix of a column that a grader has added to a set."""
CODES = dict.fromkeys(("quality", f"{PREDICTED}quality"), ("good", "usable", "reject"))
"""The names of the integer codes of a column."""

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


def matches(table: pd.DataFrame, where: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Which rows pass every filter of `where`.

    A key is a column, which must hold one of the values, or a column and an operator, such as
    `age>=` or `quality!=`. A row whose value is unknown passes no filter with an operator.
    """
    keep = np.ones(len(table), bool)
    for key, values in where.items():
        name = filtered_column(key)
        if name not in table:
            raise UserError(
                f"There is no column {name} to filter by. {suggest(name, table.columns)}"
            )
        column, sign = table[name], key.removeprefix(name)
        if sign in _COMPARISONS:
            if len(values) > 1 or not pd.api.types.is_numeric_dtype(column):
                raise UserError(f"{key} needs a column of numbers, and one number to compare with.")
            passing = _COMPARISONS[sign](column, _number(name, values[0]))
        else:
            passing = (
                ~_is_one_of(column, name, values) if sign else _is_one_of(column, name, values)
            )
        if sign:
            passing &= column.notna() if pd.api.types.is_float_dtype(column) else labelled(column)
        keep &= passing.to_numpy()
    return keep


def filtered_column(key: str) -> str:
    """The column of a filter's key, without its operator."""
    return key.rstrip("!<>=")


def _is_one_of(column: pd.Series, name: str, values: Sequence[str]) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column):
        if pd.api.types.is_float_dtype(column):  # where unknown is NaN, and -1 is a value
            values = ["nan" if value.lower() == "unknown" else value for value in values]
        return column.isin([_number(name, value) for value in values])
    for value in values:
        if name == "split" and value.lower() not in SPLITS:
            raise UserError(f"There is no split {value}. {suggest(value, SPLITS)}")
    if name in ("id", "patient", "source"):  # two files may differ in letter case alone
        return column.isin(values)
    return column.str.lower().isin([value.lower() for value in values])


def _number(column: str, value: str) -> float:
    names = {name: code for code, name in enumerate(CODES.get(column, ()))} | {"unknown": UNKNOWN}
    try:
        return (names | {"false": 0, "true": 1})[value.lower()]
    except KeyError:
        try:
            return float(value)
        except ValueError:
            raise UserError(
                f"{column}={value}: that column holds numbers. Give one, or one of: "
                f"{', '.join(names)}."
            ) from None


def labelled(column: pd.Series) -> pd.Series:
    """Which rows of a label column have a known value."""
    return column.notna() & (column != UNKNOWN) & (column != "")


def class_name(column: str, value: int | str) -> str:
    return CODES[column][int(value)] if column in CODES else str(value)


def describe_where(where: Mapping[str, Sequence[str]]) -> str:
    """Filters as they are typed after --where."""
    terms = {key if key != filtered_column(key) else f"{key}=": v for key, v in where.items()}
    return " ".join(start + ",".join(values) for start, values in terms.items())


def csv_text(table: pd.DataFrame, header: bool = True) -> str:
    """A table as CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell

    text = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**{name: text[name].map(inert) for name in text.columns})
    return safe.rename(columns=inert).to_csv(header=header, index=False)


def write_csv(path: Path, rows: pd.DataFrame | Iterable[pd.DataFrame]) -> None:
    """Write a table atomically. It may be given in pieces, to save memory."""
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        for number, table in enumerate([rows] if isinstance(rows, pd.DataFrame) else rows):
            file.write(csv_text(table, not number).encode(errors="backslashreplace"))
