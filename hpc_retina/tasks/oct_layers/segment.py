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
    VolumeSet,
    finish_volume_set,
    write_volume_shard,
)
from hpc_retina.tasks.oct_layers.framing import Geometry, Unsuitable
from hpc_retina.tasks.oct_layers.model import LayerModel
from hpc_retina.tasks.oct_layers.published import load_published
from hpc_retina.tasks.segmentation.config import SegmentSettings
from hpc_retina.training.devices import pick_device
from hpc_retina.training.models import model_of

_BYTES_PER_POINT = 7  # a boundary's row and its uncertainty, compressed


@dataclass
class SegmentLayersJob(SetJob):
    """Segments each shard of a volume set. A volume that the model cannot read is skipped."""

    options: SegmentSettings

    command = "segment"
    uses_torch = True

    @cached_property
    def source(self) -> VolumeSet:
        return VolumeSet(self.options.set_path, self.options.where).require("volumes")

    @property
    def _published(self) -> bool:
        return self.options.run.suffix.lower() == ".mat" and not self.options.run.is_dir()

    @cached_property
    def runs(self) -> list[Run]:
        """The run, or none for the published model, which saw none of a user's patients."""
        return [] if self._published else [Run(self.options.run)]

    @cached_property
    def model(self) -> LayerModel:
        """On the CPU until a worker needs it: a login node's GPU is not ours to take."""
        if self._published:
            return load_published(self.options.run)
        return model_of(self.runs[0], LayerModel)  # type: ignore[type-abstract]

    @cached_property
    def _geometries(self) -> pd.Series:
        table = self.source.table
        return pd.Series(map(Geometry.of, table.to_dict("records")), table.index)

    @cached_property
    def _seen(self) -> SeenPatients:
        return SeenPatients(self.source, self.runs, self.options.other_cohort)

    def upstream(self) -> list[Path]:
        data = self.options.set_path
        return [data] if self._published else [self.options.run, data]

    def inputs(self) -> dict[str, Any]:
        self._require_a_suitable_volume()
        model = checksum(self.options.run) if self._published else self.runs[0].identity
        return {"model": model, "data": self.source.identity}

    @cached_property
    def _skip_reasons(self) -> dict[Geometry, str]:
        """Why the model cannot read each of the set's unsuitable geometries."""
        reasons = {}
        for geometry in self._geometries.unique():
            try:
                self.model.frame(geometry)
            except Unsuitable as cause:
                reasons[geometry] = str(cause)
        return reasons

    @cached_property
    def _suitable(self) -> pd.Series:
        return ~self._geometries.isin(list(self._skip_reasons))

    def _describe_first_skipped(self) -> str:
        first = self.source.table[~self._suitable].iloc[0].to_dict()
        geometry = Geometry.of(first)
        return f"The first is {first['id']} ({geometry}). It {self._skip_reasons[geometry]}."

    def _require_a_suitable_volume(self) -> None:
        if not self._suitable.any():
            raise UserError(
                f"{self.options.run} can read none of the {len(self._suitable):,} volumes of "
                f"{self.source.path}. Its own scans are {self.model.geometry}.\n"
                f"{self._describe_first_skipped()}"
            )

    def shard_count(self) -> int:
        return len(self.source.shard_counts)

    def plan(self) -> list[str]:
        scans = self.source.table["scans"][self._suitable].sum()
        lines = [
            self.source.describe(),
            f"Finding {', '.join(self.model.boundary_names)} in {scans:,} B-scans.",
        ]
        geometries = self._geometries[self._suitable]
        if resampled := sum(self.model.frame(geometry).resamples for geometry in geometries):
            lines.append(
                f"Volumes resampled to the model's scale: {resampled:,}. "
                "Results are in their own pixels."
            )
        return lines + self._notes()

    def _notes(self) -> list[str]:
        notes = run_notes(self.runs, self.options.other_cohort)
        if skipped := (~self._suitable).sum():
            notes.append(
                f"Volumes that the model cannot read, listed in skipped.csv: {skipped:,}. "
                f"{self._describe_first_skipped()}"
            )
        trained_on = self.model.geometry
        geometries = [trained_on, *self._geometries[self._suitable].unique()]
        if not all(geometry.axial_um and geometry.lateral_um for geometry in geometries):
            notes.append(
                "Where the spacing of a scan or of the model is unknown, their scales are taken "
                "to be alike. Results are in each scan's own pixels."
            )
        labelled = np.flatnonzero(self.model.judged.any(dim=0).cpu()) * self.model.column_step
        if labelled[-1] - labelled[0] < 0.9 * trained_on.columns:
            notes.append(
                f"The model's labels cover columns {labelled[0]} to {labelled[-1]} of "
                f"{trained_on.columns}. Beyond them, it measures only as far as it is sure."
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
            rows = table.to_dict("records")
            for position, row, seen in zip(table.index, rows, self._seen.among(table), strict=True):
                geometry = Geometry.of(row)
                try:
                    self.model.frame(geometry)
                except Unsuitable as cause:
                    shard.skip(row["id"], f"the scan ({geometry}) {cause}")
                else:
                    shard.add(self.model.segment(self.source.volume(position), seen_by_model=seen))

    def finish(self, recipe: Recipe) -> None:
        totals = dict.fromkeys(("scans", "flagged_scans", SEEN_BY_MODEL), 0)
        for part in self.parts():
            with open_shard(part) as file:
                table = read_columns(file)
            for name in totals:  # a shard of skipped volumes has no columns
                totals[name] += sum(table.get(name, ()))
        notes = [f"Flagged: {totals['flagged_scans']:,} of {totals['scans']:,} B-scans."]
        if totals[SEEN_BY_MODEL]:
            notes.append(
                "Volumes from training or validation patients, which `assess` leaves out of the "
                f"errors: {totals[SEEN_BY_MODEL]:,}."
            )
        notes += self._notes()
        finish_volume_set(self.out, self.parts(), recipe, source=self.source, notes=notes)
