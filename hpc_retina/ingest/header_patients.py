"""Patient ids in files' headers: hashing them, and checking names and tables against them."""

import hmac
import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from hpc_retina.errors import UserError
from hpc_retina.store.atomic import atomic_write

_PLACEHOLDER = re.compile(r"anon(ym(ous|i[sz]ed))?|unknown|none|n/?a|[\W_0]*", re.IGNORECASE)
_KEY_BYTES = 32


def default_key_path() -> Path:
    return Path.home() / ".config" / "hpc-retina" / "patient.key"


def make_key(path: Path) -> None:
    """Create the secret, readable by its owner alone, unless it exists."""
    if not path.exists():
        with suppress(FileExistsError), atomic_write(path, exclusive=True) as scratch:
            scratch.touch(0o600)
            scratch.write_text(secrets.token_hex(_KEY_BYTES))


def read_key(path: Path) -> bytes:
    key = path.read_bytes().strip()
    if len(key) < _KEY_BYTES:
        raise UserError(f"{path} is too short to be a patient key: it needs {_KEY_BYTES} bytes.")
    return key


def pseudonym(header_patient: str, key: bytes) -> str:
    """A keyed hash of a header's patient id; empty for a placeholder such as `anonymous`.

    It needs a key because hospital numbers are few enough to try them all.
    """
    if _PLACEHOLDER.fullmatch(header_patient):
        return ""
    return hmac.digest(key, header_patient.casefold().encode(), "sha256").hex()[:20]


def divided_patients(
    table: pd.DataFrame, people: Mapping[str, str], stated: Collection[str]
) -> list[tuple[str, str, str]]:
    """Find files whose headers name one person, but which were given to different patients.

    Names such as visit1_left do that, and so does a table that lacks rows.
    `people` holds the headers' patients by id, and `stated` the files whose patient the user gave.
    Those are only listed as problems. A guess that the headers contradict is refused, unless all
    headers name one person, as after some anonymisers.
    """
    groups: dict[str, list[Any]] = defaultdict(list)
    for row in table[table["id"].isin(people)].itertuples():
        groups[people[str(row.id)]].append(row)
    problems = []
    for first, *others in groups.values():
        for row in (row for row in others if row.patient != first.patient):
            if len(groups) > 1 and not (first.source in stated and row.source in stated):
                raise UserError(
                    f"The headers of {first.source} and {row.source} name one person, but they "
                    f"would be patients {first.patient} and {row.patient}, who could be trained on "
                    "and scored on.\nInto a new --out, give every file's patient in --labels or by "
                    "a --pattern. To go by the headers, give none in --labels and, for names that "
                    "end in the eye, pass --pattern '(?P<eye>left|right)'."
                )
            detail = (
                f"{row.id} ({row.patient}, {row.split}) has the header's patient of "
                f"{first.id} ({first.patient}, {first.split})"
            )
            problems.append(("patient differs", row.source, detail))
    return problems
