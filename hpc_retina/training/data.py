"""Choosing the images or B-scans that a run fits and selects on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import pandas as pd

from hpc_retina.config.method import FundusConfig, MethodConfig
from hpc_retina.errors import UserError
from hpc_retina.metrics.leakage import overlaps
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.lineage import run_behind
from hpc_retina.store.runs import Run, Seen
from hpc_retina.store.sets import ImageSet, ShardedSet

DatasetT = TypeVar("DatasetT")


@dataclass(frozen=True)
class TrainingData(Generic[DatasetT]):
    """What a method trains on: an `ImageDataset` of photographs, or a dataset of its own."""

    train: DatasetT
    val: DatasetT
    """May be empty. It shares no patient or photograph with `train`."""
    size: int
    """The side in pixels that the model trains at."""
    pretrained: Mapping[str, Path] = field(default_factory=dict)
    """The folder of each set of pretrained weights, by the name of its setting."""
    parent: Run | None = None
    """The run that --init names."""


def select_images(
    sets: Sequence[ImageSet], config: MethodConfig
) -> tuple[TrainingData[ImageDataset], list[str]]:
    """The train and val photographs of `sets`, and sentences that count them."""
    assert isinstance(config, FundusConfig)
    smallest = min(sets, key=lambda images: images.size)
    size = config.size or smallest.size
    if size > smallest.size:
        raise UserError(
            f"{smallest.path} holds {smallest.size} px images and the model trains at {size} px.\n"
            f"Pass --size {smallest.size}, or ingest the photographs again with --size {size}."
        )
    if size > config.max_size:
        raise UserError(
            f"Training stops at {config.max_size} px and the set has {size}. Pass --size."
        )
    pool = ImageDataset.of(sets, size)
    train, val = (pool.subset(pool.table["split"] == split) for split in ("train", "val"))
    if not len(train):
        raise UserError(
            f"None of the {len(pool):,} chosen images is in the train split, which is all that "
            "`train` fits on.\nLoosen --where, or ingest more patients."
        )
    met = overlaps(val.table, train.table["patient"], train.table.get("fingerprint", ()))
    data = TrainingData(train, val.subset(~met), size)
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


def seen_in(sets: Sequence[ShardedSet], data: TrainingData) -> list[Seen]:
    """The patients that a model has seen, directly or through the generators of its images."""
    table = pd.concat([data.train.table, data.val.table])
    behind = [run_behind(images.path) for images in sets if images.manifest.get("synthetic")]
    own = Seen(list(table["patient"]), list(table.get("fingerprint", ())), None in behind)
    return [own, *(run.seen for run in behind if run and run.seen)]
