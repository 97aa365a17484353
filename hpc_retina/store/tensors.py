"""Weights on disk: safetensors with a JSON header and a checksum. Loading runs no code."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from hpc_retina.errors import DamagedFile
from hpc_retina.store.atomic import atomic_write, digest
from hpc_retina.store.formats import check_format, current_format, migrate

# One key only: safetensors writes several in random order, which would change the file's checksum.
METADATA_KEY = "hpc_retina"


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    on_cpu, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        shared = (storage := tensor.untyped_storage().data_ptr()) in storages
        on_cpu[name] = tensor.clone() if shared else tensor  # safetensors refuses shared memory
        storages.add(storage)
    stamped = {**header, "format": current_format(kind), "sha256": _checksum(on_cpu)}
    with atomic_write(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # as the umask has it: `save_file` would make it private
        try:
            safetensors.torch.save_file(on_cpu, scratch, {METADATA_KEY: json.dumps(stamped)})
        except safetensors.SafetensorError as error:
            if not (number := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from None
        scratch.chmod(mode)


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with open_tensors(path, kind) as (file, header):
        # Copied, since a tensor that maps the file would fail once NFS has replaced it.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    require_checksum(path, header, _checksum(tensors))
    content = migrate(path, kind, {**header, "tensors": tensors})
    return content.pop("tensors"), content


@contextmanager
def open_tensors(path: Path, kind: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The open safetensors file and our header. A damaged file or a newer format is refused."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
            check_format(path, kind, header.get("format"))
            yield file, header
    except (safetensors.SafetensorError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged ({error}).") from None


def require_checksum(path: Path, header: Mapping[str, Any], sha256: str) -> None:
    if header["sha256"] != sha256:
        raise DamagedFile(f"{path} is damaged: its weights do not match their checksum.")


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    sha256 = hashlib.sha256()
    for name in sorted(tensors):
        sha256.update(name.encode())
        sha256.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return sha256.hexdigest()


def default_cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "hpc-retina" / "features"


def remembered(
    cache: Path, key: object, rows: Sequence[int], compute: Callable[[list[int]], np.ndarray]
) -> np.ndarray:
    """The (len(rows), F) vectors that `compute(rows)` gives, through a cache on disk.

    `key` must hold everything else that the vectors depend on.
    """
    path = cache / f"{digest([current_format('features'), key])}.safetensors"
    try:
        saved = read_tensors(path, "features")[0]
        known = dict(zip(saved["rows"].tolist(), saved["features"].numpy(), strict=True))
    except (FileNotFoundError, DamagedFile):
        known = {}
    if missing := [row for row in rows if row not in known]:
        known |= zip(missing, compute(missing), strict=True)
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # they describe patients
        vectors = torch.from_numpy(np.stack([*known.values()]))
        write_tensors(
            path, "features", {"rows": torch.tensor(list(known)), "features": vectors}, {}
        )
    return np.stack([known[row] for row in rows])
