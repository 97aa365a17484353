"""A batch suite for retinal imaging research, on a laptop or a Slurm cluster.

Each command is a function of the same name whose keywords are the command's flags.
"""

from importlib import import_module
from typing import Any

from hpc_retina.errors import UserError
from hpc_retina.registry import COMMANDS

_HOMES = {
    "open_set": "store.dataset",
    "load_model": "training.models",
    **{command: f"jobs.{command}" for command in COMMANDS},
}
__all__ = ["UserError", *_HOMES]


def __getattr__(name: str) -> Any:
    # Imported on first use: torch alone takes seconds on a login node.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
