"""`segment`: the layer boundaries of a set's B-scans, their uncertainty and a quality flag."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.jobs import Recipe
from hpc_retina.cluster.outputs import SetJob
from hpc_retina.errors import UserError
from hpc_retina.metrics.leakage import SeenPatients, run_notes
from hpc_retina.store.atomic import checksum
from hpc_retina.store.runs import Run
from hpc_retina.store.shards import open_shard, read_columns
from hpc_retina.store.volumes import (
    SEEN_BY_MODEL,
    Volume,
    VolumeSet,
    finish_volume_set,
    write_volume_shard,
)
from hpc_retina.tasks.oct_layers.framing import Geometry, Unsuitable, columns_in_turn
from hpc_retina.tasks.oct_layers.model import LayerModel
from hpc_retina.tasks.oct_layers.published import load_published
from hpc_retina.tasks.oct_layers.quality_control import judge
from hpc_retina.tasks.segmentation.config import SegmentSettings
from hpc_retina.training.devices import pick_device
from hpc_retina.training.models import model_of

_BYTES_PER_POINT = 7  # a boundary's row and its uncertainty, compressed


@dataclass
class SegmentLayersJob(SetJob):
    options: SegmentSettings

    command = "segment"
    uses_torch = True

    @cached_property
    def source(self) -> VolumeSet:
        return VolumeSet(self.options.data, self.options.where).require("volumes")

    @property
    def _published(self) -> bool:
        return self.options.run.suffix.lower() == ".mat" and not self.options.run.is_dir()

    @cached_property
    def runs(self) -> list[Run]:
        """The run, or none for the published model, whose patients are nobody else's."""
        return [] if self._published else [Run(self.options.run)]

    @cached_property
    def model(self) -> LayerModel:
        """On the CPU until a worker needs it: a login node's GPU is not ours to take."""
        if self._published:
            return load_published(self.options.run)
        return model_of(self.runs[0], LayerModel)  # type: ignore[type-abstract]

    @cached_property
    def _geometries(self) -> pd.Series:
        return pd.Series(map(Geometry.of, self.source.table.to_dict("records")))

    @cached_property
    def _seen(self) -> SeenPatients:
        return SeenPatients(self.source, self.runs, self.options.other_cohort)

    def upstream(self) -> list[Path]:
        return [self.options.data] if self._published else [self.options.run, self.options.data]

    def inputs(self) -> dict[str, Any]:
        self._refuse_unsuitable()
        model = checksum(self.options.run) if self._published else self.runs[0].identity
        return {"model": model, "data": self.source.identity}

    def _refuse_unsuitable(self) -> None:
        model, causes = self.model, {}
        for geometry in self._geometries.unique():
            try:
                model.frame(geometry)
            except Unsuitable as cause:
                causes[geometry] = cause
        if causes:
            refused = self._geometries.isin(list(causes)).to_numpy()
            first = self.source.table[refused].iloc[0]
            geometry = Geometry.of(first.to_dict())
            raise UserError(
                f"{self.options.run} cannot read {refused.sum():,} of the {len(refused):,} volumes "
                f"of {self.source.path}. Its scans are {model.geometry}.\n"
                f"The first is {first['id']} ({geometry}). It {causes[geometry]}.\n"
                "To segment the others, choose them with --where, such as pattern=volume."
            )

    def shard_count(self) -> int:
        return len(self.source.shard_counts)

    def plan(self) -> list[str]:
        scans, model = self.source.table["scans"], self.model
        lines = [
            self.source.describe(),
            f"Seeking {', '.join(model.boundary_names)} in {scans.sum():,} B-scans.",
        ]
        sizes = [(*model.frame(one)[:2], one.rows, one.columns) for one in self._geometries]
        if resampled := sum(size[:2] != size[2:] for size in sizes):
            lines.append(
                f"Volumes resampled to the model's scale: {resampled:,}. "
                "Results are in their own pixels."
            )
        return lines + self._notes()

    def _notes(self) -> list[str]:
        notes = run_notes(self.runs, self.options.other_cohort)
        own = self.model.geometry
        if not all(one.axial_um and one.lateral_um for one in [own, *self._geometries.unique()]):
            notes.append(
                "Where spacing is unknown, scans of the model's size are taken to have its scale."
            )
        drawn = np.flatnonzero(self.model.judged.any(dim=0).cpu()) * self.model.column_step
        if drawn[-1] - drawn[0] < 0.9 * own.columns:
            notes.append(
                f"The model's labels cover columns {drawn[0]} to {drawn[-1]} of {own.columns}. "
                "Beyond them its lines are unchecked, and the quality score does not look."
            )
        return notes

    def estimate(self) -> tuple[int, int]:
        table = self.source.table
        points = int((table["scans"] * table["columns"]).sum())
        per_column = _BYTES_PER_POINT * len(self.model.boundary_names) + 4  # and its position
        return points * per_column, self.shard_count() + 3

    def make(self, index: int, path: Path) -> None:
        table = self.source.shard_table(list(self.source.shard_counts)[index])
        self.model.to(pick_device(exact=True))
        with write_volume_shard(path) as shard:
            for position, seen in zip(table.index, self._seen.among(table), strict=True):
                shard.add(segmented(self.model, self.source.volume(position), seen))

    def finish(self, recipe: Recipe) -> None:
        flagged = seen = 0
        for part in self.parts():
            with open_shard(part) as file:
                table = read_columns(file)
            flagged, seen = (
                flagged + table["flagged_scans"].sum(),
                seen + table[SEEN_BY_MODEL].sum(),
            )
        notes = [f"Flagged: {flagged:,} of {self.source.table['scans'].sum():,} B-scans."]
        if seen:
            notes.append(f"Volumes of patients that the model has met, never scored: {seen:,}.")
        notes += self._notes()
        finish_volume_set(self.out, self.parts(), recipe, source=self.source, notes=notes)


def segmented(model: LayerModel, volume: Volume, seen_by_model: bool = False) -> Volume:
    """What a segmentation holds for one volume."""
    assert volume.bscans is not None
    turn = columns_in_turn(volume.order, volume.shape[2])
    back = turn.argsort()
    found = list(model.segment(volume.bscans.take(turn, axis=2), Geometry.of(volume.columns())))
    scores, reasons = zip(
        *(judge(scan.evidence, model.spec["usual"]) for scan in found), strict=True
    )
    return volume.segmented(
        np.stack([scan.boundaries[:, back] for scan in found]),
        model.boundary_names,
        uncertainty=np.stack([scan.uncertainty[:, back] for scan in found]),
        quality_score=np.array(scores, np.float32),
        flag_reasons=reasons,
        seen_by_model=seen_by_model,
    )
