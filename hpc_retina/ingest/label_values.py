"""What the cells of a label table mean, and which further columns are safe to keep."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from hpc_retina.config.base import plain_name
from hpc_retina.errors import UserError
from hpc_retina.store.tables import CODES, UNKNOWN

Value = str | int | float

STANDARD_COLUMNS = ("patient", "quality", "dr_grade", "laterality", "split")
EYES = {
    **dict.fromkeys(("left", "l", "os", "le", "left eye"), "left"),
    **dict.fromkeys(("right", "r", "od", "re", "right eye"), "right"),
}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_BLANKS = frozenset({"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "null", "unknown"})  # noqa: RUF001
_DR_NAMES = (
    ("no_dr", "normal", "no_apparent_retinopathy"),
    ("mild", "mild_npdr"),
    ("moderate", "moderate_npdr"),
    ("severe", "severe_npdr"),
    ("proliferative", "proliferative_dr", "proliferate_dr", "pdr"),
)
_CHOICES: Mapping[str, Mapping[str, Value]] = {
    "quality": {name: code for code, name in enumerate(CODES["quality"])},
    "dr_grade": {name: code for code, names in enumerate(_DR_NAMES) for name in names},
    "laterality": {plain_name(name): eye for name, eye in EYES.items()},
    "split": SPLIT_NAMES,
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
_MAX_CATEGORIES = 20
_MAX_MEASURE = 10_000


def read_cell(column: str, text: str) -> Value | None:
    """A cell's value, or None if it is unknown. Raises ValueError with what was expected."""
    folded = _folded(text)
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


def code_of(text: str) -> Value:
    """A cell as a code to compare: a number if it is one, and otherwise lower-case text."""
    number = _number(folded := _folded(text))
    return folded if number is None else number


class Recoder:
    """The user's translations of each column's codes, from --recode or a recipe."""

    def __init__(self, recode: Mapping[str, Mapping[str, str]]) -> None:
        for column, rules in recode.items():
            for code, meaning in rules.items():
                try:
                    read_cell(column, meaning)
                except ValueError as expected:
                    raise UserError(
                        f"The code {code} is recoded as {meaning}, but {column} is {expected}, or "
                        "unknown. Correct the rule."
                    ) from None
        self._rules = {
            column: {code_of(code): meaning for code, meaning in rules.items()}
            for column, rules in recode.items()
        }

    def lookup(self, column: str, text: str) -> str | None:
        """What the user says that this cell means; None if no rule covers it."""
        if not (rules := self._rules.get(column)):
            return None
        if (code := code_of(text)) in rules:
            return rules[code]
        patterns = (key for key in rules if text and isinstance(key, str) and "*" in key)
        return next((rules[key] for key in patterns if fnmatchcase(str(code), key)), None)

    def read(self, column: str, text: str) -> Value | None:
        """`read_cell`, after the translation."""
        meaning = self.lookup(column, text)
        return read_cell(column, text if meaning is None else meaning)

    def renumbers(self, column: str) -> bool:
        """Whether a rule gives a number a meaning, so that the usual scale does not apply."""
        rules = self._rules.get(column, {}).items()
        return any(not isinstance(code, str) and _folded(to) not in _BLANKS for code, to in rules)


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _number(text: str) -> int | float | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text) or _THOUSANDS.fullmatch(text):  # 1,234 could be either
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def looks_like_a_label(column: str, values: Collection[Value]) -> bool:
    """Whether it holds small numbers or a few categories, under a heading that is not personal."""
    if _PERSONAL.search(column):
        return False
    distinct = set(values)
    if all(not isinstance(value, str) and abs(value) < _MAX_MEASURE for value in distinct):
        return True
    if any(re.search(r"\d{4}|\d+[/.-]\d+[/.-]\d+|@", str(value)) for value in distinct):
        return False
    return len(distinct) <= min(_MAX_CATEGORIES, max(3, len(values) // 3))


def fill_column(values: list[Value | None]) -> list[Value]:
    """Give a column one type. Unknown is -1 among codes, NaN among measures, and "" in text."""
    known = [value for value in values if value is not None]
    if any(isinstance(value, str) for value in known):
        return ["" if value is None else str(value) for value in values]
    if all(isinstance(value, int) and value >= UNKNOWN for value in known):
        return [UNKNOWN if value is None else value for value in values]
    return [math.nan if value is None else float(value) for value in values]
