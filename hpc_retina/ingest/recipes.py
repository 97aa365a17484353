"""A dataset recipe: where a collection keeps its images, labels, patients and masks."""

import re
from collections.abc import Mapping
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from hpc_retina.config.base import OneOrMany, Settings, plain_keys, plain_name, read_toml
from hpc_retina.config.masks import MaskKind
from hpc_retina.errors import UserError
from hpc_retina.ingest.oct.config import LAYERS, SECOND_LAYERS, Scans
from hpc_retina.store.defaults import Defaults


def _parse_columns(value: Any) -> Any:
    """From NAME=HEADING terms, or from a table whose values are one heading or several."""
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple):
        terms = (str(term).partition("=") for term in value)
        pairs = [(name, heading or name) for name, _, heading in terms]
    elif isinstance(value, dict):
        listed = {
            name: own if isinstance(own, list | tuple) else [own] for name, own in value.items()
        }
        pairs = [(name, heading) for name, own in listed.items() for heading in own]
    else:
        return value
    columns: dict[str, list[str]] = {}
    for name, heading in dict.fromkeys((plain_name(name), str(own)) for name, own in pairs):
        columns.setdefault(name, []).append(heading)
    return columns


def _parse_recode(value: Any) -> Any:
    """From COLUMN:CODE=MEANING,CODE=MEANING terms, or from a table of tables."""
    if isinstance(value, str):
        value = [value]
    if isinstance(value, dict) and all(isinstance(rules, dict) for rules in value.values()):
        rules = [(name, code, to) for name, own in value.items() for code, to in own.items()]
    elif isinstance(value, list | tuple):
        rules = [rule for term in value for rule in _recode_rules(str(term))]
    else:
        return value
    recode: dict[str, dict[str, str]] = {}
    for name, code, meaning in rules:
        text = "unknown" if meaning is None else str(meaning).strip()
        if recode.setdefault(plain_name(name), {}).setdefault(str(code).strip(), text) != text:
            raise ValueError(f"the code {code} of {name} is given two meanings")
    return recode


def _recode_rules(term: str) -> list[tuple[str, str, str]]:
    column, _, rest = term.partition(":")
    if "=" in column or not re.fullmatch(r"([^=]*=[^=,]*(,|$))+", rest):
        raise ValueError("write COLUMN:CODE=MEANING, as in quality:1=good,0=reject")
    return [(column, code, meaning) for code, meaning in re.findall(r"([^=]*)=([^=,]*),?", rest)]


def _check_pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    if not groups:
        raise ValueError("put the patient's part in brackets, as in '^(.+?)_'")
    return pattern


def _check_glob(glob: str) -> str:
    if not (glob := glob.replace("\\", "/").strip().removeprefix("./")):
        raise ValueError('write a file pattern, such as "images/*"')
    return re.sub(r"/(\*\*)?$", lambda end: "/**/*" if end[1] else "/*", glob)


def _lower(name: Any) -> str:
    return str(name).strip().lower()


ColumnNames = Annotated[dict[str, list[str]], BeforeValidator(_parse_columns)]
"""From a column's name in the set to its headings in the user's tables."""
Recode = Annotated[dict[str, dict[str, str]], BeforeValidator(_parse_recode)]
"""For each column, from the user's codes to what they mean."""
NamePattern = Annotated[str, AfterValidator(_check_pattern)]
Glob = Annotated[str, AfterValidator(_check_glob)]
"""Matched against the end of a path, in any letter case."""
Split = Annotated[Literal["train", "val", "test"], BeforeValidator(_lower)]
MaskValue = Annotated[int, Field(ge=0)] | tuple[int, int, int]


class Mask(Settings):
    """One kind of drawn mask in a recipe. A bare string stands for its `file`."""

    file: Glob
    """With {stem} or a named group of `pattern` filled in."""
    kind: Annotated[MaskKind, BeforeValidator(_lower)] | None = None
    """What it marks, if its name does not say."""
    values: Annotated[
        list[MaskValue], BeforeValidator(lambda one: [one] if isinstance(one, int) else one)
    ] = []  # noqa: RUF012
    """The grey levels, palette indices or colours that are inside it (default: all but black)."""
    missing: Annotated[Literal["unknown", "empty"], BeforeValidator(_lower)] = "unknown"
    """What it means that a photograph has no such file."""

    @model_validator(mode="before")
    @classmethod
    def _from_file(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {_lower(key): own for key, own in value.items()}
        return {"file": value} if isinstance(value, str) else value

    def fields(self) -> set[str]:
        """The names in braces in `file`."""
        return {field for _, field, _, _ in Formatter().parse(self.file) if field is not None}


class Part(Settings):
    """A part of a recipe: files that share their tables, split and masks."""

    cohort: Annotated[str, BeforeValidator(str)] | None = None
    """Whose numbering of patients the files use."""
    images: Annotated[list[Glob], OneOrMany] = ["*"]  # noqa: RUF012
    labels: Annotated[list[Glob], OneOrMany] = []  # noqa: RUF012
    """Tables, looked for among --labels and then in the sources."""
    listed_only: bool = False
    """Take only the photographs that those tables list."""
    split: Split | None = None
    split_by_folder: bool = True
    """Take splits from folders named train, val and test, unless a part states its split."""
    laterality: Annotated[Literal["left", "right"], BeforeValidator(_lower)] | None = None
    pattern: NamePattern | None = None
    columns: ColumnNames = {}  # noqa: RUF012
    optional_columns: ColumnNames = {}  # noqa: RUF012
    """As `columns`, for headings that only some releases of a dataset have."""
    recode: Recode = {}  # noqa: RUF012
    masks: dict[str, Mask] = {}  # noqa: RUF012
    oct: Scans | None = None
    """Makes it a recipe for OCT scans."""

    @property
    def headings(self) -> dict[str, list[str]]:
        """The headings of each column, whether required or optional."""
        return self.optional_columns | self.columns

    @model_validator(mode="after")
    def _check(self) -> Self:
        known = {"stem", *re.compile(self.pattern or "").groupindex}
        for name, mask in self.masks.items():
            if not name or name != plain_name(name):
                raise ValueError(f"masks: write the name {name!r} as {plain_name(name)!r}")
            if not mask.fields() or mask.fields() - known:
                choices = ", ".join(f"{{{field}}}" for field in sorted(known))
                raise ValueError(f"masks.{name} must name its photograph by one of {choices}")
        if self.oct and self.masks.keys() - {LAYERS, SECOND_LAYERS}:
            raise ValueError(f"the masks of OCT scans are named {LAYERS} and {SECOND_LAYERS}")
        if self.oct and self.masks and not (self.oct.regions or self.oct.mat):
            raise ValueError("list the masks' regions and boundaries under [oct]")
        if self.listed_only and not self.labels:
            raise ValueError("listed_only needs labels")
        return self

    def with_flags(self, flags: Mapping[str, Any]) -> Self:
        """This part with the flags that were given. Those that hold tables add to its own."""
        values = self.model_dump(exclude_none=True)
        for name, value in flags.items():
            values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
        for column, rules in self.recode.items():
            values["recode"][column] = rules | values["recode"][column]
        return self.check(
            values, f"The recipe with {'--pattern' if 'pattern' in flags else 'flags'}"
        )


def load_recipe(name_or_path: str | Path | None, defaults: Defaults | None = None) -> list[Part]:
    """A recipe's parts. Top-level keys hold for every `[[part]]`, and a recipe needs none.

    With the `defaults` of a set, a shipped recipe is read as it was when the set was begun.
    """
    if name_or_path is None:
        return [Part()]
    shared, file = (defaults or Defaults()).toml("datasets", name_or_path)
    if cohort := read_toml(file).get("cohort"):
        shared["cohort"] = cohort
    parts = shared.pop("part", [{}])
    if not (parts and isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        raise UserError(f"{file}: begin each part with the line [[part]].")
    if any("cohort" in plain_keys(part, file) for part in parts):
        raise UserError(f"{file}: a set has one cohort. Put that key above the first [[part]].")
    return [Part.check({**shared, **plain_keys(part, file)}, origin=file) for part in parts]
