"""A set's columns as a table: filtering them, and writing them for a spreadsheet."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from hpc_retina.errors import UserError, suggest
from hpc_retina.store.atomic import atomic_write

SPLITS = ("train", "val", "test")
_TRAIN_SHARE, _VAL_SHARE = 0.70, 0.15


def split_of(patient: str) -> str:
    """70/15/15, whatever the letter case of the patient's id."""
    position = int.from_bytes(hashlib.sha256(patient.casefold().encode()).digest()[:8]) / 2**64
    return SPLITS[(position >= _TRAIN_SHARE) + (position >= _TRAIN_SHARE + _VAL_SHARE)]


def settle_split(patient: str, official: str | None, val_is_given: bool) -> str:
    """An `official` split stands. Unless it has a `val` part, one is hashed out of its `train`."""
    hashed = split_of(patient)
    if official == "train" and hashed == "val" and not val_is_given:
        return "val"
    return official or hashed


UNKNOWN = -1
PREDICTED = "predicted_"
"""The prefix of a column that a grader has added to a set."""
CODES = dict.fromkeys(("quality", f"{PREDICTED}quality"), ("good", "usable", "reject"))
"""The names of the integer codes of a column."""

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


def matches(table: pd.DataFrame, where: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Which rows hold, in each column of `where`, one of its values."""
    keep = np.ones(len(table), bool)
    for name, wanted in where.items():
        if name not in table:
            raise UserError(
                f"There is no column {name} to filter by. {suggest(name, table.columns)}"
            )
        column = table[name]
        if pd.api.types.is_numeric_dtype(column):
            keep &= column.isin([_number(name, value) for value in wanted]).to_numpy()
            continue
        for value in wanted:
            if name == "split" and value.lower() not in SPLITS:
                raise UserError(f"There is no split {value}. {suggest(value, SPLITS)}")
        # An id or a patient is spelt exactly: two files may differ in letter case alone.
        if name not in ("id", "patient", "source"):
            column, wanted = column.str.lower(), [value.lower() for value in wanted]
        keep &= column.isin(wanted).to_numpy()
    return keep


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
    """Where a label column has a value."""
    return column.notna() & (column != UNKNOWN) & (column != "")


def class_name(column: str, value: int | str) -> str:
    return CODES[column][int(value)] if column in CODES else str(value)


def describe_where(where: Mapping[str, Sequence[str]]) -> str:
    return " ".join(f"{column}={','.join(values)}" for column, values in where.items())


def csv_text(table: pd.DataFrame, header: bool = True) -> str:
    """What a spreadsheet would run as a formula gets an apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell

    text = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**{name: text[name].map(inert) for name in text.columns})
    return safe.rename(columns=inert).to_csv(header=header, index=False)


def write_csv(path: Path, rows: pd.DataFrame | Iterable[pd.DataFrame]) -> None:
    """One table, or its pieces."""
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        for number, table in enumerate([rows] if isinstance(rows, pd.DataFrame) else rows):
            file.write(csv_text(table, not number).encode(errors="backslashreplace"))
