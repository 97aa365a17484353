"""A dataset recipe: where a collection keeps its images, labels, patients and masks."""

import re
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from hpc_retina.config.base import OneOrMany, Settings, find_toml, plain_keys, plain_name, read_toml
from hpc_retina.errors import UserError
from hpc_retina.ingest.oct.config import LAYERS, SECOND_LAYERS, Scans


def _parse_columns(value: Any) -> Any:
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple):
        pairs = (str(term).partition("=") for term in value)
        value = {name: heading or name for name, _, heading in pairs}
    if isinstance(value, dict):
        return {plain_name(name): heading for name, heading in value.items()}
    return value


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


ColumnNames = Annotated[dict[str, str], BeforeValidator(_parse_columns)]
"""From a column's name in the set to its heading in the user's tables."""
NamePattern = Annotated[str, AfterValidator(_check_pattern)]
Glob = Annotated[str, AfterValidator(_check_glob)]
"""Matched against the end of a path, in any letter case."""
Split = Annotated[Literal["train", "val", "test"], BeforeValidator(lambda name: str(name).lower())]


class Part(Settings):
    """Files that share their tables, split and masks."""

    images: Annotated[list[Glob], OneOrMany] = ["*"]  # noqa: RUF012
    labels: Annotated[list[Glob], OneOrMany] = []  # noqa: RUF012
    """Tables, looked for among --labels and then in the sources."""
    listed_only: bool = False
    """Take only the photographs that those tables list."""
    split: Split | None = None
    laterality: Literal["left", "right"] | None = None
    pattern: NamePattern | None = None
    columns: ColumnNames = {}  # noqa: RUF012
    masks: dict[str, Glob] = {}  # noqa: RUF012
    """Each kind of mask and its file, with {stem} or a named group of `pattern` filled in."""
    oct: Scans | None = None
    """Makes it a recipe for OCT scans."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        known = {"stem", *re.compile(self.pattern or "").groupindex}
        for name, template in self.masks.items():
            if not name or name != plain_name(name):
                raise ValueError(f"masks: write the name {name!r} as {plain_name(name)!r}")
            used = {field for _, field, _, _ in Formatter().parse(template) if field is not None}
            if not used or used - known:
                choices = ", ".join(f"{{{field}}}" for field in sorted(known))
                raise ValueError(f"masks.{name} must name its photograph by one of {choices}")
        if self.oct and self.masks.keys() - {LAYERS, SECOND_LAYERS}:
            raise ValueError(f"the masks of OCT scans are named {LAYERS} and {SECOND_LAYERS}")
        if self.oct and self.masks and not (self.oct.regions or self.oct.mat):
            raise ValueError("list the masks' regions and boundaries under [oct]")
        if self.listed_only and not self.labels:
            raise ValueError("listed_only needs labels")
        return self

    def with_flags(
        self, pattern: str | None, columns: dict[str, str], oct: dict[str, Any] | None
    ) -> Self:
        own = self.model_dump(exclude_none=True)
        flags = {"pattern": pattern or self.pattern, "columns": self.columns | columns}
        if oct is not None:
            flags["oct"] = own.get("oct", {}) | oct
        return self.check(own | flags, f"The recipe with {'--pattern' if pattern else 'flags'}")


def load_recipe(name_or_path: str | Path | None) -> list[Part]:
    """Top-level keys hold for every `[[part]]`; a recipe without one is a single part."""
    if name_or_path is None:
        return [Part()]
    file = find_toml("datasets", name_or_path)
    shared = read_toml(file)
    parts = shared.pop("part", [{}])
    if not (parts and isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        raise UserError(f"{file}: begin each part with the line [[part]].")
    return [Part.check({**shared, **plain_keys(part, file)}, origin=file) for part in parts]
