"""Choosing the images or B-scans that a run fits and selects on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import pandas as pd

from hpc_retina.config.method import FundusConfig, MethodConfig
from hpc_retina.errors import UserError
from hpc_retina.metrics.leakage import Overlap, OverlapFinder, record_seen
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.lineage import run_behind, teachers_seen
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
    shapes_only: bool = False
    """Set when a method is built on the login node, only to see its tensors' shapes. Its
    `__init__` should then read no image."""
    cache: Path | None = None
    """A private folder for what `Method.prepare` makes. The trials of a search share it."""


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
    dataset = ImageDataset.of(sets, size)
    train, val = (dataset.subset(dataset.table["split"] == split) for split in ("train", "val"))
    if not len(train):
        raise UserError(
            f"None of the {len(dataset):,} chosen images is in the train split, which is all that "
            "`train` fits on.\nLoosen --where, or ingest more patients."
        )
    leaked = shared_with_train(sets, train.table, val.table)
    data = TrainingData(train, val.subset(~leaked), size)
    notes = [
        f"Fitting on {len(train):,} train images and validating on {len(data.val):,} val images, "
        f"at {size} px. The {len(dataset) - len(train) - len(val):,} test images are not read."
    ]
    if leaked.any():
        notes.append(
            "Val images left out for sharing a patient id or a photograph with train: "
            f"{leaked.sum():,}."
        )
    if not len(data.val):
        notes.append("With no val image, nothing is validated and the last model is kept.")
    return data, notes


def shared_with_train(
    sets: Sequence[ShardedSet], train: pd.DataFrame, val: pd.DataFrame
) -> np.ndarray:
    """Which rows of `val` are, or may be, of a person in `train`. Both are chosen from `sets`."""
    seen = [record_seen(_rows_used(source, train), source.cohort) for source in sets]
    shared: set[str] = set()
    for source in sets:
        rows, finder = _rows_used(source, val), OverlapFinder(seen, source.cohort)
        finder.search(rows)
        shared.update(rows["patient"][finder.overlaps(rows) != Overlap.NONE])
    return val["patient"].isin(shared).to_numpy()


def seen_in(sets: Sequence[ShardedSet], data: TrainingData) -> list[Seen]:
    """The patients that a model has seen, directly or through other models.

    Those are the generators of its images, and the teachers whose predictions its sets hold.
    """
    used = pd.concat([data.train.table, data.val.table])
    direct = [record_seen(_rows_used(source, used), source.cohort) for source in sets]
    direct += [seen for source in sets for seen in teachers_seen(source.path)]
    generators = [run_behind(source.path) for source in sets if source.manifest.get("synthetic")]
    return [*direct, *(run.seen if run and run.seen else Seen(others=True) for run in generators)]


def _rows_used(source: ShardedSet, used: pd.DataFrame) -> pd.DataFrame:
    """The set's own rows for the patients and splits in a dataset's table."""
    table = source.table
    return table[table["patient"].isin(used["patient"]) & table["split"].isin(used["split"])]
