"""Atomic writes. A job may die at any line, so a file is written beside its place and renamed."""

import errno
import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpc_retina.errors import UserError

SCRATCH_PATTERN = f".{'[0-9a-f]' * 16}.partial"

WRITE_GUARDS: dict[Path, Callable[[Path], None]] = {}
"""For each folder that this process has claimed, a check that raises if the claim has been lost."""


def check_may_write(path: Path) -> None:
    """Raise if `path` is in a folder that another command has taken over from this one."""
    for folder in (path, *path.parents):
        if guard := WRITE_GUARDS.get(folder):
            guard(path)


@contextmanager
def atomic_write(path: Path, *, exclusive: bool = False, sync: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds.

    With `exclusive`, raise FileExistsError instead of replacing a file. Without `sync` it is
    quicker, but a node that dies may leave an empty file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield scratch
        if sync:
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
        check_may_write(path)
        (os.link if exclusive else os.replace)(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, exclusive: bool = False) -> None:
    with atomic_write(path, exclusive=exclusive) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any, *, exclusive: bool = False, indent: int | None = 1) -> None:
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n", exclusive=exclusive)


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        if error.errno != errno.ESTALE:  # on NFS, another node has just replaced the file
            raise
        return path.read_bytes()


def has_appeared(path: Path) -> bool:
    """Whether a file that another node writes exists. NFS may answer `exists` from a cache."""
    try:
        return path.name in os.listdir(path.parent)  # noqa: PTH208
    except FileNotFoundError:
        return False


def read_json(path: Path) -> Any:
    try:
        return json.loads(_read_bytes(path))
    except ValueError as error:
        raise UserError(
            f"{path} is damaged ({error}).\nDelete it and repeat the command that made its folder."
        ) from None


def checksum(path: Path) -> str:
    """The SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
