"""When two spellings of a patient id mean one person."""

import re
import unicodedata


def patient_key(patient: str) -> str:
    """The same text for every spelling of one id, such as `0017`, `17` and `17.0`.

    Spreadsheets drop leading zeros, and people vary letter case and separators (`P-017`, `p17`).
    Separators between two numbers count, so `1-17` and `11-7` stay apart.
    """
    text = re.sub(r"^(\d+)\.0$", r"\1", unicodedata.normalize("NFKC", patient).casefold().strip())
    words = re.findall(r"\d+|[^\d\s_-]+", text)
    return " ".join(word.lstrip("0") or "0" if word.isdecimal() else word for word in words) or text
