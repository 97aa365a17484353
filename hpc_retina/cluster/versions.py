"""The code that an attempt runs: a snapshot of this package, and the versions of its libraries."""

import hashlib
import platform
import shutil
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from hpc_retina.cluster.attempts import Attempt
from hpc_retina.console import say
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import checksum
from hpc_retina.store.formats import read_versioned, write_versioned

_PACKAGES = ("hpc-retina", "torch", "numpy", "scipy", "pillow", "h5py", "isal", "ray")
_PACKAGE = Path(__file__).parent.parent
_SHIPPED_FOLDERS = ("datasets", "slurm", "tune_spaces")
PLUGIN_COPIES = "plugin-*.py"
SOURCE = "hpc-retina's source"


@cache
def installed() -> dict[str, str]:
    """Versions by name, with a checksum of the source, since a checkout changes without one."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    source = hashlib.sha256()
    for file in sorted(_PACKAGE.rglob("*.py")):
        source.update(file.read_bytes())
    return {**versions, SOURCE: source.hexdigest()[:12]}


def snapshot(folder: Path) -> None:
    """Copy this package into `folder`, laid out as in a wheel, for a Slurm job to import.

    Editing or upgrading the package then changes nothing for jobs that are queued or running.
    """
    files = {file: file.relative_to(_PACKAGE) for file in _PACKAGE.rglob("[!.]*.*")}
    if not (_PACKAGE / "shipped").exists():  # a checkout keeps these beside the package
        for name in _SHIPPED_FOLDERS:
            for file in (_PACKAGE.parent / name).glob("*.toml"):
                files[file] = Path("shipped", name, file.name)
    for file, place in files.items():
        if file.suffix != ".pyc" and file.is_file():
            (copy := folder / _PACKAGE.name / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    changed = (name for name in before if before[name] != now.get(name))
    return "; ".join(f"{name} was {before[name]} and is {now.get(name)}" for name in changed)


def _with_plugins(attempt: Attempt) -> dict[str, str]:
    """The versions, and a checksum of the attempt's copy of each plug-in."""
    copies = enumerate(sorted(attempt.private.glob(PLUGIN_COPIES)), 1)
    return installed() | {f"plug-in {number}": checksum(file)[:12] for number, file in copies}


def _file(attempt: Attempt) -> Path:
    return attempt.path.with_suffix(".versions")


def require_unchanged(attempt: Attempt) -> None:
    """Record the versions at an attempt's first start, and insist on them at any other."""
    if not _file(attempt).exists():
        with suppress(FileExistsError):
            write_versioned(_file(attempt), "versions", _with_plugins(attempt), exclusive=True)
    if changes := differences(read_versioned(_file(attempt), "versions"), _with_plugins(attempt)):
        raise UserError(
            f"The code changed while {attempt.out} was being made: {changes}.\n"
            "Finished work is kept. Repeat the command to continue, with this code or the old."
        )


def mention_changes(earlier: Attempt | None, attempt: Attempt) -> None:
    """Say so if `attempt` continues the `earlier` one with other code."""
    recorded = (
        read_versioned(_file(earlier), "versions") if earlier and _file(earlier).exists() else {}
    )
    if changes := differences(recorded, _with_plugins(attempt)):
        say(f"Continuing with other code than the last attempt had: {changes}.")
