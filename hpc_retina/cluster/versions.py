"""The code that an attempt began with, so that a restart under other code is noticed."""

import hashlib
import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from hpc_retina.cluster.attempts import Attempt
from hpc_retina.console import say
from hpc_retina.errors import UserError
from hpc_retina.store.formats import read_versioned, write_versioned

_PACKAGES = ("hpc-retina", "torch", "numpy", "scipy", "pillow", "h5py", "isal", "ray")
SOURCE = "hpc-retina's source"


@cache
def installed() -> dict[str, str]:
    """The source's checksum is there because a checkout changes without a new version number."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    source = hashlib.sha256()
    for file in sorted(Path(__file__).parent.parent.rglob("*.py")):
        source.update(file.read_bytes())
    return {**versions, SOURCE: source.hexdigest()[:12]}


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    changed = (name for name in before if before[name] != now.get(name))
    return "; ".join(f"{name} was {before[name]} and is {now.get(name)}" for name in changed)


def _file(attempt: Attempt) -> Path:
    return attempt.path.with_suffix(".versions")


def require_unchanged(attempt: Attempt) -> None:
    """Record the versions at an attempt's first start, and insist on them at any other."""
    if not _file(attempt).exists():
        with suppress(FileExistsError):
            write_versioned(_file(attempt), "versions", installed(), exclusive=True)
    if changes := differences(read_versioned(_file(attempt), "versions"), installed()):
        raise UserError(
            f"The code changed while {attempt.out} was being made: {changes}.\n"
            "Finished work is kept. Repeat the command to continue, with this code or the old."
        )


def mention_changes(earlier: Attempt | None) -> None:
    recorded = (
        read_versioned(_file(earlier), "versions") if earlier and _file(earlier).exists() else {}
    )
    if changes := differences(recorded, installed()):
        say(f"Continuing with other code than the last attempt had: {changes}.")
