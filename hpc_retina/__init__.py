"""A batch suite for retinal imaging research, on a laptop or a Slurm cluster.

Each command is a function of the same name whose keywords are the command's flags. `load_model`
gives a trained model, and `open_set` a set as a torch `Dataset`.
"""

import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hpc_retina.cli.commands import (
    assess,
    cancel,
    compare,
    degrade,
    demo,
    doctor,
    enhance,
    export,
    generate,
    grade,
    ingest,
    logs,
    segment,
    status,
    train,
    tune,
    verify,
)
from hpc_retina.errors import UserError
from hpc_retina.registry import COMMANDS, resolve

if TYPE_CHECKING:
    from hpc_retina.store.dataset import open_set
    from hpc_retina.training.models import load_model

# OpenMP threads otherwise spin for milliseconds after each operation. Where threads outnumber free
# cores, they spin on the cores that the others wait for. torch reads this when it is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

_IMPORTED_ON_USE = {
    "open_set": "store.dataset:open_set",
    "load_model": "training.models:load_model",
}
"""These need torch, whose import takes seconds on a login node."""

__all__ = [
    "UserError",
    "assess",
    "cancel",
    "compare",
    "degrade",
    "demo",
    "doctor",
    "enhance",
    "export",
    "generate",
    "grade",
    "ingest",
    "load_model",
    "logs",
    "open_set",
    "segment",
    "status",
    "train",
    "tune",
    "verify",
]


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module 'hpc_retina' has no attribute '{name}'")
        return resolve(_IMPORTED_ON_USE[name])

    def __setattr__(self, name: str, value: Any) -> None:
        """Importing the packages `ingest` and `tune` must not hide the functions of those names."""
        if not (name in COMMANDS and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = _Package
