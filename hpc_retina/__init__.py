"""A batch suite for retinal imaging research, on a laptop or a Slurm cluster.

Each command is a function of the same name whose keywords are the command's flags.
"""

import os
import sys
from types import ModuleType
from typing import Any

from hpc_retina.errors import UserError
from hpc_retina.registry import COMMANDS, resolve

# OpenMP threads otherwise spin for milliseconds after each operation. Where threads outnumber free
# cores, they spin on the cores that the others wait for. torch reads this when it is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

_FUNCTIONS = {
    "open_set": "store.dataset:open_set",
    "load_model": "training.models:load_model",
    **{name: command.function_name for name, command in COMMANDS.items()},
}
__all__ = ["UserError", *_FUNCTIONS]


class _Package(ModuleType):
    """Imports each function on first use, since torch alone takes seconds on a login node."""

    def __getattribute__(self, name: str) -> Any:
        # Not __getattr__: once imported, the subpackages `ingest` and `tune` would hide the
        # functions of the same names.
        if name in _FUNCTIONS:
            return resolve(_FUNCTIONS[name])
        return super().__getattribute__(name)


sys.modules[__name__].__class__ = _Package


def __dir__() -> list[str]:
    return __all__
