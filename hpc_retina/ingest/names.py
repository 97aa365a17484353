"""What a file's name and folders say: its patient, its eye, its split and other labels."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hpc_retina.config.base import plain_name
from hpc_retina.errors import UserError
from hpc_retina.ingest.headings import standard_name
from hpc_retina.ingest.label_values import EYES, SPLIT_NAMES, Recoder, Value
from hpc_retina.ingest.recipes import Part
from hpc_retina.ingest.sources import Entry, split_suffix

# The tail allows for a second shot: 17_left_2, 17_left (1).
_EYEPACS_NAME = r"^(?P<patient>.+)[_-](?P<eye>left|right)(?:[^a-z].*)?$"
_UK_BIOBANK_NAME = re.compile(r"(?P<patient>\d+)_2101(?P<field>[1-8])_\d+_\d+(?:\D.*)?")
"""The odd fields, such as 21015, are left eyes."""
_EYE_WORDS = tuple(
    re.compile(rf"^(?P<before>.*)(?<![^\W\d_])(?P<eye>{words})(?P<after>{tail})$", re.IGNORECASE)
    for words, tail in (
        ("left|right", r"(?:[\W_]?eye)?(?:[^a-z].*)?"),
        ("OD|OS", r"(?:[^a-z].*)?"),
        ("LE|RE|L|R", r"\d?(?:[\W_].*)?"),
    )
)
"""The clearest first. A word may follow a digit, as in RET001OD, but not a letter."""
_SEPARATORS = " _-.,()[]"
_GENERIC_WORD = re.compile(r"(im|img|image|eye|fundus|photo|pic|picture|scan|retina)?s?", re.I)
_VISIT = re.compile(
    r"(visit|session|exam|scan|shot|series|year|month|week|day|follow[\W_]?up)[\W_]?\d\d?|v\d"
    r"|baseline|(19|20)\d\d[\W_]?(0\d|1[012])[\W_]?[0-3]\d",
    re.IGNORECASE,
)
_GROUP_FOLDER = re.compile(r"(batch|part|site|fold|class|grade|level)[\W_]?\d+", re.IGNORECASE)
_SPLIT_FOLDER = re.compile(
    rf"(?:[a-z\d]_)?(?P<split>{'|'.join(SPLIT_NAMES)})_?(?:set|data|dataset|images|imgs|photos)?"
)


class PatientAndEye(NamedTuple):
    """As a file's name gives them. Each is empty if it does not."""

    patient: str = ""
    eye: str = ""


def pattern_groups(entry: Entry, pattern: str | None) -> dict[str, str]:
    """The groups that `pattern` finds in the stem or, if it has a slash, in the relative path.

    An unnamed first group is `patient`. Without a pattern, names such as `17_left` are read.
    """
    expression = re.compile(pattern or _EYEPACS_NAME, re.IGNORECASE)
    text = split_suffix(entry.name)[0] if "/" in expression.pattern else entry.stem
    if not (match := expression.search(text)):
        return {}
    groups = match.groupdict()
    if 1 not in expression.groupindex.values() and "patient" not in map(standard_name, groups):
        is_split = len(groups) > 0 and (match[1] or "").casefold() in SPLIT_NAMES
        groups["split" if is_split else "patient"] = match[1]
    return {name: value for name, value in groups.items() if value}


def pattern_columns(part: Part) -> dict[str, str]:
    """The column that each named group fills. Groups that only find masks fill none."""
    for_masks = {field for mask in part.masks.values() for field in mask.fields()}
    groups = re.compile(part.pattern or "").groupindex
    columns = {group: standard_name(group) for group in groups}
    standard = ("patient", "laterality")
    return {g: name for g, name in columns.items() if g not in for_masks or name in standard}


def labels_from_pattern(entry: Entry, part: Part, recoder: Recoder) -> dict[str, Value]:
    """The labels that the groups of a part's pattern give a file."""
    columns = {"patient": "patient", "split": "split"} | pattern_columns(part)
    labels = {}
    for group, text in (pattern_groups(entry, part.pattern) if part.pattern else {}).items():
        if not (column := columns.get(group)):
            continue
        try:
            value = text if column == "patient" else recoder.read(column, text)
        except ValueError as expected:
            raise UserError(
                f"In {entry.name}, the pattern's group {group} is {text!r}, but {column} is "
                f"{expected}.\nSay what it means, as in --recode '{column}:{text}=unknown', or "
                "rename the group."
            ) from None
        if value is not None:
            labels[column] = value
    return labels


def read_by_first_rules(entry: Entry, pattern: str | None) -> PatientAndEye:
    """A name as sets made under the first reading rules read it, which appending must match."""
    usual = pattern_groups(entry, None)
    groups = pattern_groups(entry, pattern)
    named = re.compile(pattern or "").groupindex.keys()
    patient = groups.get("patient", "") if "patient" in named or named <= {"eye"} else ""
    return PatientAndEye(patient, EYES.get((usual | groups).get("eye", "").casefold(), ""))


def has_plain_name(entry: Entry) -> bool:
    """Whether it is named `<patient>_left` or `_right`, which leaves little room for doubt."""
    return bool(pattern_groups(entry, None))


def guess_patient_and_eye(entry: Entry) -> PatientAndEye:
    """Read the usual ways of naming an eye: `17_left`, `01L`, `RET001OD`, `OS_17`, `P17/OD/x`."""
    stem, folders = entry.stem, entry.name.split("/")[:-1]
    if match := _UK_BIOBANK_NAME.fullmatch(stem):
        return PatientAndEye(match["patient"], "left" if int(match["field"]) % 2 else "right")
    for match in filter(None, (words.search(stem) for words in _EYE_WORDS)):
        before, after = match["before"].strip(_SEPARATORS), match["after"].strip(_SEPARATORS)
        eye = EYES[match["eye"].casefold()]
        if _VISIT.fullmatch(before):
            return PatientAndEye(_patient_folder(folders) or _named_folder(folders) or before, eye)
        if not _GENERIC_WORD.fullmatch(before):
            return PatientAndEye(before, eye)
        # The eye comes first. One digit after it counts shots, if a folder names the patient.
        number = next((word for word in re.split(r"[\W_]+", after) if _has_digit(word)), "")
        in_folder = _patient_folder(folders) if len(number.lstrip("0")) < 2 else ""
        return PatientAndEye(in_folder or number or _named_folder(folders) or before, eye)
    for depth, folder in reversed(list(enumerate(folders))):
        if eye := EYES.get(plain_name(folder).replace("_", " "), ""):
            patient = _patient_folder(folders[:depth]) or _patient_folder(folders[depth:])
            return PatientAndEye(patient or (stem if _has_digit(stem) else ""), eye)
    return PatientAndEye()


def _has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))


def _named_folder(folders: Sequence[str]) -> str:
    """The innermost folder whose name is not that of a visit, a batch, a split or an eye."""
    for folder in reversed(folders):
        usual = (_VISIT, _GROUP_FOLDER, _GENERIC_WORD, _SPLIT_FOLDER)
        if folder.casefold() not in EYES and not any(
            p.fullmatch(plain_name(folder)) for p in usual
        ):
            return folder
    return ""


def _patient_folder(folders: Sequence[str]) -> str:
    """As `_named_folder`, but with a number. A single digit is more often a class."""
    return _named_folder([folder for folder in folders if _has_digit(folder) and len(folder) > 1])


def split_of_folder(entry: Entry) -> str:
    """The split that a folder within the source names, such as `test` or `Training Set`."""
    for folder in reversed(entry.name.split("/")[:-1]):
        if match := _SPLIT_FOLDER.fullmatch(plain_name(folder)):
            return SPLIT_NAMES[match["split"]]
    return ""
