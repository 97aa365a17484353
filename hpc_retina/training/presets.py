"""How a preset, a TOML file and flags combine into a method's settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic_core import to_jsonable_python

from hpc_retina.config.base import flag, read_toml
from hpc_retina.config.method import MethodConfig
from hpc_retina.console import say
from hpc_retina.errors import UserError, suggest
from hpc_retina.registry import method_spec
from hpc_retina.store.defaults import Defaults
from hpc_retina.store.formats import migrate, with_format


def preset_values(method: str, preset: str, defaults: Defaults | None = None) -> dict[str, Any]:
    """Every setting of a preset: today's, or as `defaults` remembers it for a folder."""
    declaration = method_spec(method).config
    presets = {"default": {}, **declaration.presets}
    if preset not in presets:
        raise UserError(f"{method} has no preset {preset}. {suggest(preset, presets)}")
    fields = declaration.model_fields.items()
    declared = {
        name: field.get_default(call_default_factory=True)
        for name, field in fields
        if not field.is_required()
    }
    current = to_jsonable_python({**declared, **presets[preset]})
    return (defaults or Defaults()).settings(f"presets/{method}/{preset}", declaration, current)


def resolve_config(
    method: str, base: str | Mapping[str, Any], file: Path | None, flags: Mapping[str, Any]
) -> MethodConfig:
    """Apply `file` and then `flags` to `base`, which is a preset's name or its values."""
    declaration = method_spec(method).config
    values = preset_values(method, base) if isinstance(base, str) else dict(base)
    in_file = _read_config(method, file) if file else {}
    written_by_run = _is_complete(declaration, in_file)
    if written_by_run:
        values |= declaration.values_before_added()
    if file:
        declaration.check(values | in_file, origin=file)
    config = declaration.check({**values, **in_file, **flags})
    for name, cause in config.unused_settings().items():
        if name in flags:
            raise UserError(f"{flag(name)} has no effect with {cause}. Leave it out.")
        if name not in in_file or _is_in_a_preset(method, name, in_file[name]):
            continue
        message = f"{file}: {name} has no effect with {cause}."
        if not written_by_run:
            raise UserError(f"{message} Delete that line.")
        say(message)  # a run's file lists every setting, and must stay usable as it is
    return config


def config_text(method: str, config: MethodConfig) -> str:
    """Every setting, as a file for --config."""
    settings = config.model_dump(mode="json", exclude_none=True)
    return tomli_w.dumps(with_format("config", {"method": method, **settings}))


def _read_config(method: str, file: Path) -> dict[str, Any]:
    values = migrate(file, "config", {"format": 1, "method": method, **read_toml(file)})
    if str(written_for := values.pop("method")).strip().lower() != method.lower():
        raise UserError(f"{file} holds settings for {written_for}, not for {method}.")
    return values


def _is_complete(declaration: type[MethodConfig], values: Mapping[str, Any]) -> bool:
    """Whether `values` hold every setting of the release that wrote them, as a run's file does."""
    added = declaration.values_before_added()
    return all(
        name in values or name in added or field.default is None  # TOML has no null
        for name, field in declaration.model_fields.items()
    )


def _is_in_a_preset(method: str, name: str, value: Any) -> bool:
    presets = {"default", *method_spec(method).config.presets}
    return any(preset_values(method, preset).get(name) == value for preset in presets)
