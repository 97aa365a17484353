"""The dimensions of a search: a range or choices for a setting, or for a part of one."""

import copy
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from hpc_retina.config.base import Settings
from hpc_retina.errors import UserError


class Range(Settings):
    """A dimension that takes any number between two limits."""

    low: float
    high: float
    log: bool = False
    """Sample on a logarithmic scale."""
    step: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) must be below high ({self.high:g})")
        if self.log and self.low <= 0:
            raise ValueError("a log range must begin above 0; to try 0, give a list of choices")
        if self.log and self.step:
            raise ValueError("give log or step, not both")
        if self.step and self.step > self.high - self.low:
            raise ValueError("the step is longer than the range")
        return self


class WholeRange(Range):
    """A range for a setting that takes whole numbers."""


class Choices(Settings):
    """A dimension that takes one of a list of values."""

    choices: Annotated[list[Any], Field(min_length=1)]

    @field_validator("choices")
    @classmethod
    def _distinct(cls, choices: list[Any]) -> list[Any]:
        if any(choice in choices[:at] for at, choice in enumerate(choices)):
            raise ValueError("a choice is given twice")
        return choices


Dimension = Range | Choices
_MARKS = {"low", "high", "log", "step", "choices", "min", "max"}


def plain_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def read_dimensions(
    table: Mapping[str, Any], origin: str, prefix: str = ""
) -> Iterator[tuple[str, Dimension]]:
    """Each dimension by its dotted name, such as `widths.0`, however the TOML nests it."""
    for key, value in table.items():
        name = prefix + plain_key(key)
        where = f"{origin}: space.{name}"
        if isinstance(value, list):
            yield name, Choices.check({"choices": value}, where)
        elif not isinstance(value, dict) or not value:
            raise UserError(
                f"{where} is neither a range nor a list of choices.\nWrite {{ low = 1, high = 9 }} "
                "or [1, 3, 9]; a fixed value belongs under [settings]."
            )
        elif marks := _MARKS & {plain_key(inner) for inner in value}:
            kind = Choices if "choices" in marks else Range
            yield name, kind.check({plain_key(k): v for k, v in value.items()}, where)
        else:
            yield from read_dimensions(value, origin, f"{name}.")


def points(dimension: Dimension, most: int) -> list[Any] | None:
    """Every value of a dimension. None if there are more than `most`."""
    if isinstance(dimension, Choices):
        return dimension.choices
    whole = isinstance(dimension, WholeRange)
    if not (step := dimension.step or whole):
        return None
    count = int(min((dimension.high - dimension.low) / step + 1e-9, most)) + 1
    values = (float(f"{dimension.low + n * step:.12g}") for n in range(count))
    return [int(value) if whole else value for value in values] if count <= most else None


def value_at(settings: Mapping[str, Any], name: str) -> Any:
    """Raises LookupError where a dotted name leads nowhere."""
    value: Any = settings
    for part in name.split("."):
        value = value[_index(value, part)]
    return value


def with_values(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    changed = copy.deepcopy(dict(settings))
    for name, value in values.items():
        outer, _, last = name.rpartition(".")
        holder: Any = value_at(changed, outer) if outer else changed
        holder[_index(holder, last)] = copy.deepcopy(value)
    return changed


def _index(holder: Any, part: str) -> int | str:
    if isinstance(holder, list) and part.isdecimal():
        return int(part)
    if isinstance(holder, Mapping):
        return part
    raise LookupError(part)


def format_value(value: Any) -> str:
    """A value for a table or a label."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value)
