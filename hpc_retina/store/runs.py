"""Runs: folders that hold one trained model. A run is finished once it holds `run.json`."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from hpc_retina.errors import UserError
from hpc_retina.store.atomic import checksum
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.manifests import RUN

MANIFEST = RUN
MODEL = "model.safetensors"
CONFIG = "config.toml"
METRICS = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
SAMPLES = "samples"
REPORT = "report.html"
PATIENT_DATA = "patient_data"
PREPARED = f"{PATIENT_DATA}/prepared"
SEEN = f"{PATIENT_DATA}/seen.json"
SCREEN = f"{PATIENT_DATA}/screen.safetensors"


@dataclass(frozen=True)
class Seen:
    """The patients and photographs that a model was trained or validated on."""

    patients: list[str] = field(default_factory=list)
    """The patient ids from sets that state no cohort."""
    fingerprints: list[str] = field(default_factory=list)
    others: bool = False
    """Whether there may be more, behind a synthetic set or a parent run without its data."""
    cohorts: dict[str, list[str]] = field(default_factory=dict)
    """The patient ids of each cohort that was stated."""


class Run:
    """A finished run: its manifest, and a model that matches the checksum there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self.method: str = self.manifest["method"]
        self.identity: str = self.manifest["model_sha256"]
        if not model_intact(path):
            raise UserError(
                f"{path / MODEL} is missing or is not the model that {MANIFEST} records.\n"
                "Repeat the `train` command: it writes the model again from the last checkpoint."
            )

    @cached_property
    def seen(self) -> Seen | None:
        """What the model was trained on. None if the run was shared without its patient data."""
        if not (self.path / SEEN).exists():
            return None
        return Seen(**read_versioned(self.path / SEEN, "seen"))


def read_manifest(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).is_file():
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path of the run.")
        raise UserError(
            f"{path} is not a finished run: it has no {MANIFEST}.\n"
            "Give the --out folder of a `train` command, and repeat that command if it stopped."
        )
    return read_versioned(path / MANIFEST, "run")


def model_intact(path: Path) -> bool:
    model = path / MODEL
    return model.exists() and checksum(model) == read_manifest(path)["model_sha256"]


def write_seen(path: Path, parts: Sequence[Seen]) -> None:
    (path / PATIENT_DATA).mkdir(mode=0o770, exist_ok=True)  # the umask decides for the group
    cohorts = sorted({cohort for part in parts for cohort in part.cohorts})
    merged = Seen(
        patients=sorted({patient for part in parts for patient in part.patients}),
        fingerprints=sorted({code for part in parts for code in part.fingerprints if code}),
        others=any(part.others for part in parts),
        cohorts={
            cohort: sorted({patient for part in parts for patient in part.cohorts.get(cohort, ())})
            for cohort in cohorts
        },
    )
    write_versioned(path / SEEN, "seen", asdict(merged))


def finish_run(path: Path, facts: Mapping[str, Any]) -> None:
    manifest = {"kind": "run", "model_sha256": checksum(path / MODEL), **facts}
    write_versioned(path / MANIFEST, "run", manifest)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    if not (path / METRICS).exists():
        return []
    return _records((path / METRICS).read_bytes().splitlines())


def validation_at(path: Path, images_seen: int) -> dict[str, float]:
    records = (record for record in read_metrics(path) if record["images_seen"] == images_seen)
    values = {name: value for record in records for name, value in record.items()}
    return {name.removeprefix("val_"): values[name] for name in values if name.startswith("val_")}


def images_seen(path: Path) -> int:
    """How many images training has seen. Only the end of the metrics file is read."""
    if not (path / METRICS).exists():
        return 0
    with (path / METRICS).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 16_384))
        records = _records(file.read().splitlines())
    return records[-1]["images_seen"] if records else 0


def _records(lines: Iterable[bytes]) -> list[dict[str, Any]]:
    records = []
    for line in lines:
        try:
            records.append(json.loads(line))
        except ValueError:  # cut short by a kill, or still being written
            continue
    return [record for record in records if isinstance(record, dict)]
