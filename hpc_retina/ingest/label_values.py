"""What the cells of a label table mean, and which further columns are safe to keep."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping

from hpc_retina.config.base import plain_name
from hpc_retina.ingest.patients import EYES
from hpc_retina.store.tables import CODES, UNKNOWN

Value = str | int | float

_BLANKS = frozenset({"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "null", "unknown"})  # noqa: RUF001
_DR_NAMES = (
    ("no_dr", "normal", "no_apparent_retinopathy"),
    ("mild", "mild_npdr"),
    ("moderate", "moderate_npdr"),
    ("severe", "severe_npdr"),
    ("proliferative", "proliferative_dr", "pdr"),
)
_CHOICES: Mapping[str, Mapping[str, Value]] = {
    "quality": {name: code for code, name in enumerate(CODES["quality"])},
    "dr_grade": {name: code for code, names in enumerate(_DR_NAMES) for name in names},
    "laterality": {plain_name(name): eye for name, eye in EYES.items()},
    "split": {
        **dict.fromkeys(("train", "training"), "train"),
        **dict.fromkeys(("val", "valid", "validation"), "val"),
        **dict.fromkeys(("test", "testing"), "test"),
    },
}
_EXPECTED = {
    "quality": "0 or good, 1 or usable, 2 or reject",
    "dr_grade": "0 to 4",
    "laterality": "left or right",
    "split": "train, val or test",
}
_PERSONAL = re.compile(
    r"name|birth|address|phone|mail|post_?code|insur|passport|comment|remark|"
    r"(^|_)(dob|born|date|time|id|mrn|ssn|nhs|zip|initials|notes?|number|no)($|_)"
)
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)(e[+-]?\d{1,2})?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_ERROR = re.compile(r"#(ref!|value!|num!|null!|div/0!|name\?)")
_ROUNDED = re.compile(r"\d[.,]\d+e\+\d+")
_MAX_CATEGORIES, _LARGEST_MEASURE = 20, 10_000


def read_cell(column: str, text: str) -> Value | None:
    """None for a blank. Raises ValueError, saying what is expected, for a value out of range."""
    folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if folded in _BLANKS:
        return None
    if column == "patient":
        if _ROUNDED.fullmatch(folded) or _ERROR.fullmatch(folded):
            raise ValueError("an id in full, not a spreadsheet's rounding or error")
        return re.sub(r"^(\d+)\.0$", r"\1", " ".join(text.split()))
    number = _number(folded)
    if column not in _CHOICES:
        if _ERROR.fullmatch(folded):
            return None
        return " ".join(text.casefold().split()) if number is None else number
    if number == UNKNOWN:
        return None
    value = _CHOICES[column].get(plain_name(folded)) if number is None else number
    if value is None or value not in _CHOICES[column].values():
        raise ValueError(_EXPECTED[column])
    return value


def _number(text: str) -> int | float | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text) or _THOUSANDS.fullmatch(text):  # 1,234 could be either
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def looks_like_a_label(column: str, values: Collection[Value]) -> bool:
    """Small numbers or a few repeated categories, under a heading that names nothing personal."""
    if _PERSONAL.search(column):
        return False
    distinct = set(values)
    if all(not isinstance(value, str) and abs(value) < _LARGEST_MEASURE for value in distinct):
        return True
    if any(re.search(r"\d{4}|\d+[/.-]\d+[/.-]\d+|@", str(value)) for value in distinct):
        return False
    return len(distinct) <= min(_MAX_CATEGORIES, max(3, len(values) // 3))


def fill_column(values: list[Value | None]) -> list[Value]:
    """One type throughout. Unknown is -1 among codes, NaN among measures, and empty among text."""
    known = [value for value in values if value is not None]
    if any(isinstance(value, str) for value in known):
        return ["" if value is None else str(value) for value in values]
    if all(isinstance(value, int) and value >= UNKNOWN for value in known):
        return [UNKNOWN if value is None else value for value in values]
    return [math.nan if value is None else float(value) for value in values]
