"""Reading and writing files that state their format. Old formats are migrated as they are read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpc_retina.errors import UserError
from hpc_retina.store.atomic import read_json, write_json
from hpc_retina.store.migrations import MIGRATIONS, Content


def current_format(kind: str) -> int:
    """The format in which this release writes files of `kind`, a key of `MIGRATIONS`."""
    return len(MIGRATIONS[kind]) + 1


def with_format(kind: str, content: Mapping[str, Any]) -> Content:
    """`content` as it is stored: with its format, and that of the recipe that it holds."""
    recipe = {"recipe": with_format("recipe", content["recipe"])} if "recipe" in content else {}
    return {"format": current_format(kind), **content, **recipe}


def check_format(path: Path, kind: str, stated: object) -> int:
    """The format that the file at `path` states, if this release can read it."""
    if not str(stated).isdecimal() or not int(str(stated)):
        raise UserError(f"{path} was not written by hpc-retina. Check the path.")
    if (version := int(str(stated))) > current_format(kind):
        raise UserError(
            f"{path} has format {version}, and this hpc-retina reads formats up to "
            f"{current_format(kind)}.\nUpgrade hpc-retina to open it."
        )
    return version


def migrate(path: Path, kind: str, stored: Any) -> Content:
    """What was read from `path`, in the current format and without its `format` key."""
    content = dict(stored) if isinstance(stored, dict) else {}
    version = check_format(path, kind, content.pop("format", None))
    for migration in MIGRATIONS[kind][version - 1 :]:
        content = migration(content)
    if isinstance(content.get("recipe"), dict):
        content["recipe"] = migrate(path, "recipe", {"format": 1, **content["recipe"]})
    return content


def read_versioned(path: Path, kind: str) -> Content:
    """Read a JSON file of `kind`, migrated to the current format."""
    return migrate(path, kind, read_json(path))


def write_versioned(
    path: Path,
    kind: str,
    content: Mapping[str, Any],
    *,
    exclusive: bool = False,
    indent: int | None = 1,
) -> None:
    """Write a JSON file of `kind` atomically, with its format."""
    write_json(path, with_format(kind, content), exclusive=exclusive, indent=indent)
