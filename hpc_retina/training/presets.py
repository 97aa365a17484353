"""Every method's settings, and how a preset, a file and flags combine into them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpc_retina.config.base import read_toml
from hpc_retina.errors import UserError, suggest
from hpc_retina.tasks.enhancement.config import EnhancerConfig
from hpc_retina.tasks.grading.config import GraderConfig
from hpc_retina.tasks.oct_layers.config import LayersConfig
from hpc_retina.tasks.synthesis.config import GanConfig, VaeConfig
from hpc_retina.training.config import MethodConfig

CONFIGS: dict[str, type[MethodConfig]] = {
    "gan": GanConfig,
    "vae": VaeConfig,
    "enhancer": EnhancerConfig,
    "grader": GraderConfig,
    "layers": LayersConfig,
}


def config_class(method: str) -> type[MethodConfig]:
    if method not in CONFIGS:
        raise UserError(f"There is no method {method}. {suggest(method, CONFIGS)}")
    return CONFIGS[method]


def resolve_config(
    method: str, preset: str, file: Path | None, flags: Mapping[str, Any]
) -> MethodConfig:
    """The preset, then the file, then the flags."""
    config = config_class(method)
    if preset not in config.presets:
        raise UserError(f"{method} has no preset {preset}. {suggest(preset, config.presets)}")
    values = dict(config.presets[preset])
    if file:
        values |= read_toml(file)
        if (written_for := values.pop("method", method)) != method:
            raise UserError(f"{file} holds settings for {written_for}, not for {method}.")
        config.check(values, origin=file)
    return config.check({**values, **flags})
