"""What a measure means. Each task declares its own in its `meanings.py`, and reports show them."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Meaning:
    """Two short sentences that let a newcomer read a number."""

    text: str
    """What is measured."""
    yardstick: str
    """What a good or a usual value is, or what to compare it with."""

    def __str__(self) -> str:
        return f"{self.text} {self.yardstick}"


Meanings = Mapping[str, Meaning]
"""By the measure's name. A `*` in a key stands for any text, such as the name of a mask."""


def meaning_of(meanings: Meanings, name: str) -> Meaning | None:
    """The meaning under that very name, or else under the first pattern that matches it."""
    matches = (meaning for pattern, meaning in meanings.items() if fnmatchcase(name, pattern))
    return meanings.get(name) or next(matches, None)
