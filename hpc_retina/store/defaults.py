"""The defaults that a folder was begun with. A repeat uses them, whatever has changed since.

A recipe records them under keys such as `presets/gan/cpu`, `flags/enhance`, `tune_spaces/gan` and
`datasets/drive`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from hpc_retina.config.base import Settings, find_toml, is_shipped, read_toml
from hpc_retina.config.placement import Command
from hpc_retina.store.manifests import read_recipe

CommandT = TypeVar("CommandT", bound=Command)


class Defaults:
    """Looks up defaults for the folder `out`, and remembers in `used` those that were asked for."""

    def __init__(self, out: Path | None = None) -> None:
        recipe = read_recipe(out) if out else None
        self._recorded: dict[str, Any] = (recipe or {}).get("defaults", {})
        self.folder_is_begun = recipe is not None
        self.used: dict[str, Any] = {}

    def settings(
        self, key: str, declaration: type[Settings], current: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The `current` defaults of some settings, or those that the folder records under `key`."""
        values = dict(current)
        if key in self._recorded:
            recorded = declaration.values_before_added() | self._recorded[key]
            values |= {name: recorded[name] for name in values if name in recorded}
        self.used[key] = values
        return dict(values)

    def flags(self, command: str, options: CommandT) -> CommandT:
        """`options`, with the folder's defaults for the flags that the user left out."""
        current = {
            name: to_jsonable_python(field.default)
            for name, field in type(options).model_fields.items()
            if name not in Command.model_fields and not field.is_required()
        }
        defaults = self.settings(f"flags/{command}", type(options), current)
        changed = {name: value for name, value in defaults.items() if value != current[name]}
        given = {name: getattr(options, name) for name in options.model_fields_set}
        return options.check(changed | given) if changed else options

    def toml(self, folder: str, name_or_path: str | Path) -> tuple[dict[str, Any], Path]:
        """The content and path of a user's TOML file, or of the one shipped in `folder`."""
        path = find_toml(folder, name_or_path)
        if not is_shipped(path):
            return read_toml(path), path
        key = f"{folder}/{path.stem}"
        self.used[key] = self._recorded.get(key) or read_toml(path)
        return dict(self.used[key]), path
