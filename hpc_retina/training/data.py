"""Choosing the images or B-scans that a run fits and selects on."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from hpc_retina.errors import UserError
from hpc_retina.metrics.leakage import overlaps
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.lineage import run_behind
from hpc_retina.store.runs import Seen
from hpc_retina.store.sets import ImageSet, unknown_patients_notes
from hpc_retina.store.volumes import VolumeSet
from hpc_retina.tasks.oct_layers.data import ScanDataset
from hpc_retina.training.config import FundusConfig, MethodConfig
from hpc_retina.training.method import TrainingData

MAX_SIZE = 1024

TrainingSets = Sequence[ImageSet | VolumeSet]


def open_sets(
    config: MethodConfig, paths: Sequence[Path], where: Mapping[str, Sequence[str]]
) -> TrainingSets:
    if isinstance(config, FundusConfig):
        return [ImageSet(path, where) for path in paths]
    return [VolumeSet(path, where).require("volumes") for path in paths]


def choose_data(sets: TrainingSets, config: MethodConfig) -> tuple[TrainingData, list[str]]:
    """The data as `config` trains on it, and sentences that give its counts."""
    if isinstance(config, FundusConfig):
        data, notes = _choose_images([one for one in sets if isinstance(one, ImageSet)], config)
    else:
        data, notes = _choose_scans([one for one in sets if isinstance(one, VolumeSet)])
    used = [one.table[one.table["split"] != "test"] for one in sets]
    return data, notes + unknown_patients_notes(used)


def _choose_scans(sets: Sequence[VolumeSet]) -> tuple[TrainingData, list[str]]:
    pool = ScanDataset.of(sets)
    train, val = (pool.subset(pool.table["split"] == split) for split in ("train", "val"))
    met = overlaps(val.table, train.table["patient"], train.table["fingerprint"].unique())
    data = TrainingData(train, val.subset(~met))
    tested = sum(int(one.table["scans"][one.table["split"] == "test"].sum()) for one in sets)
    notes = [
        f"Fitting on {train.describe()} and validating on {data.val.describe()}. "
        f"The {tested:,} test scans are not read.",
        f"Boundaries: {', '.join(pool.boundary_names)}. Scans: {pool.geometry}.",
    ]
    if met.any():
        notes.append(
            f"Val scans left out for sharing a patient or a scan with train: {met.sum():,}."
        )
    if not len(data.val):
        notes.append("With no labelled val scan, nothing is validated and the last model is kept.")
    return data, notes


def _choose_images(
    sets: Sequence[ImageSet], config: FundusConfig
) -> tuple[TrainingData, list[str]]:
    smallest = min(sets, key=lambda images: images.size)
    size = config.size or smallest.size
    if size > smallest.size:
        raise UserError(
            f"{smallest.path} holds {smallest.size} px images and the model trains at {size} px.\n"
            f"Pass --size {smallest.size}, or ingest the photographs again with --size {size}."
        )
    if size > MAX_SIZE:
        raise UserError(f"Training stops at {MAX_SIZE} px and the set has {size}. Pass --size.")
    pool = ImageDataset.of(sets, size)
    train, val = (pool.subset(pool.table["split"] == split) for split in ("train", "val"))
    if not len(train):
        raise UserError(
            f"None of the {len(pool):,} chosen images is in the train split, which is all that "
            "`train` fits on.\nLoosen --where, or ingest more patients."
        )
    met = overlaps(val.table, train.table["patient"], train.table.get("fingerprint", ()))
    data = TrainingData(train, val.subset(~met))
    notes = [
        f"Fitting on {len(train):,} train images and validating on {len(data.val):,} val images, "
        f"at {size} px. The {len(pool) - len(train) - len(val):,} test images are not read."
    ]
    if met.any():
        notes.append(
            f"Val images left out for sharing a patient or a photograph with train: {met.sum():,}."
        )
    if not len(data.val):
        notes.append("With no val image, nothing is validated and the last model is kept.")
    return data, notes


def seen_in(sets: TrainingSets, data: TrainingData) -> list[Seen]:
    """The patients that a model meets, itself or through the generators of its images."""
    table = pd.concat([data.train.table, data.val.table])
    behind = [run_behind(images.path) for images in sets if images.manifest.get("synthetic")]
    own = Seen(list(table["patient"]), list(table.get("fingerprint", ())), None in behind)
    return [own, *(run.seen for run in behind if run and run.seen)]
