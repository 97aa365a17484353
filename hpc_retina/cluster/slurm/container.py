"""Running a job's Python inside an Apptainer image."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from hpc_retina.config.profiles import Profile
from hpc_retina.errors import UserError
from hpc_retina.store.pretrained import WEIGHTS


def python_in_container(profile: Profile, gpus: bool, paths: Iterable[Path]) -> str | None:
    """The shell words that start that Python with `paths` bound. None without a container."""
    if not profile.container:
        return None
    needed = {form for path in paths if path.exists() for form in _forms(path)}
    outermost = sorted(path for path in needed if not needed.intersection(path.parents))
    words = ["apptainer", "exec", *(["--nv"] if gpus else [])]
    for path in outermost:
        if ":" in str(path) or "," in str(path):
            raise UserError(f"Apptainer cannot bind {path}: rename it without a comma or a colon.")
        words += ["--bind", str(path)]
    command = shlex.join(words)
    if profile.scratch:
        command += f" --bind {_quoted_but_for_variables(profile.scratch)}"
    image = str(Path(profile.container).expanduser().absolute())
    return f"{command} {shlex.join([*profile.container_options, image, profile.container_python])}"


def _forms(path: Path) -> Iterator[Path]:
    """What must be bound for `path` to work: itself, and wherever its links lead."""
    yield from (path, path.resolve())
    if path.is_dir() and (path / WEIGHTS).is_symlink():  # as in Hugging Face's cache
        for link in filter(Path.is_symlink, path.iterdir()):
            yield Path(os.path.normpath(path / link.readlink())).parent
            yield link.resolve().parent


def _quoted_but_for_variables(path: str) -> str:
    """A shell word in which variables, such as $TMPDIR, are expanded and nothing else is."""
    pieces = re.split(r"(\$\w+|\$\{\w+\})", path)
    return "".join(f'"{p}"' if at % 2 else shlex.quote(p) for at, p in enumerate(pieces) if p)
