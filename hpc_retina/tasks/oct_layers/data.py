"""The labelled B-scans of one or more volume sets, as training sees them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hpc_retina.errors import UserError
from hpc_retina.store.volumes import Volume, VolumeSet
from hpc_retina.tasks.oct_layers.framing import Geometry, Unsuitable, columns_in_turn, frame_of
from hpc_retina.training.data import TrainingData, shared_with_train

_MIN_COLUMNS = 4  # a scan with fewer drawn counts as unlabelled


@dataclass(frozen=True)
class Scan:
    """One labelled B-scan."""

    bscan: np.ndarray
    """As stored, but a circle always starts temporally and goes up."""
    boundaries: np.ndarray
    """(K, columns), in the order of the dataset's names, with NaN where not drawn."""
    geometry: Geometry


@dataclass(frozen=True)
class ScanDataset:
    """The labelled B-scans of some volume sets, and the geometry of a model that can read them."""

    sets: Sequence[VolumeSet]
    table: pd.DataFrame
    """A row for each B-scan: `set`, `position` and `scan` find it; `patient`, `split` and
    `fingerprint` are its volume's."""
    boundary_names: tuple[str, ...]
    geometry: Geometry
    """The model's. Every scan can be resampled to it."""

    @classmethod
    def of(cls, sets: Sequence[VolumeSet]) -> "ScanDataset":
        """The labelled scans of the train and val patients. No test volume is opened."""
        records, geometries, orders = [], {}, set()
        drawn: set[str] = set()
        for index, volumes in enumerate(sets):
            table = volumes.table
            used = table[(table["split"] != "test") & (table["labelled_scans"] > 0)]
            for position in used.index:
                volume = volumes.volume(position, bscans=False)
                assert volume.boundaries is not None
                known = np.isfinite(volume.boundaries)
                scans = np.flatnonzero(known.any(axis=1).sum(axis=1) >= _MIN_COLUMNS)
                row = {
                    name: volume.row.get(name, "") for name in ("patient", "split", "fingerprint")
                }
                row |= {"set": index, "position": position, "geometry": Geometry.of(volume.row)}
                records += [{**row, "scan": scan} for scan in scans]
                geometries[row["geometry"]] = f"{volumes.path}: {volume.id}"
                orders.add(volume.boundary_names)
                if row["split"] == "train":
                    drawn.update(np.compress(known[scans].any(axis=(0, 2)), volume.boundary_names))
        if len(drawn) < 2:
            raise UserError(
                f"{', '.join(str(volumes.path) for volumes in sets)}: the chosen volumes of the "
                f"train split have labels for {len(drawn)} boundaries, and `train layers` needs "
                "two or more.\nIngest scans with masks or with the scanner's lines, loosen "
                "--where, or set the splits by hand. docs/layers.md shows how to start without "
                "labels."
            )
        table = pd.DataFrame(records)
        geometry = _common_geometry(list(table["geometry"][table["split"] == "train"]))
        for other, example in geometries.items():
            try:
                frame_of(other, geometry)
            except Unsuitable as cause:
                raise UserError(
                    f"{example} ({other}) cannot share a model with the others ({geometry}). "
                    f"It {cause}.\nOr leave it out with --where, such as pattern=volume."
                ) from None
        names = tuple(name for name in _common_order(orders) if name in drawn)
        return cls(sets, table, names, geometry)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def size(self) -> int:
        return self.geometry.rows

    def subset(self, keep: np.ndarray | pd.Series) -> "ScanDataset":
        return replace(self, table=self.table[np.asarray(keep)].reset_index(drop=True))

    def describe(self) -> str:
        return f"{len(self):,} labelled scans (patients: {self.table['patient'].nunique():,})"

    def spread(self, count: int) -> list[int]:
        """Up to `count` rows, evenly spaced."""
        return list(np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int))

    def scan(self, row: int) -> Scan:
        place = self.table.iloc[row]
        volume = self.sets[place["set"]].scan(place["position"], place["scan"])
        assert volume.bscans is not None
        bscan = volume.bscans[0].take(columns_in_turn(volume.order, volume.shape[2]), axis=1)
        return Scan(bscan, self._boundaries_of(volume), place["geometry"])

    def boundaries(self, row: int) -> np.ndarray:
        """Those of `scan`, without reading its pixels."""
        place = self.table.iloc[row]
        volumes = self.sets[place["set"]]
        return self._boundaries_of(volumes.scan(place["position"], place["scan"], bscans=False))

    def _boundaries_of(self, volume: Volume) -> np.ndarray:
        assert volume.boundaries is not None
        lines = dict(zip(volume.boundary_names, volume.boundaries[0], strict=True))
        absent = np.full(volume.shape[2], np.nan, np.float32)
        boundaries = np.stack([lines.get(name, absent) for name in self.boundary_names])
        return boundaries[:, columns_in_turn(volume.order, volume.shape[2])]


def _common_geometry(scans: Sequence[Geometry]) -> Geometry:
    """The commonest pattern and size with its median spacing, widened to the widest such scan."""
    kinds = Counter((scan.family, scan.rows, scan.columns) for scan in scans)
    family, rows, columns = kinds.most_common(1)[0][0]
    usual = [
        scan for scan in scans if (scan.family, scan.rows, scan.columns) == (family, rows, columns)
    ]

    def median(values: Sequence[float | None]) -> float | None:
        known = sorted(value for value in values if value)
        return known[len(known) // 2] if known else None

    axial_um = median([scan.axial_um for scan in usual])
    lateral_um = median([scan.lateral_um for scan in usual])
    if lateral_um and family != "circular":
        widest_um = max(s.columns * (s.lateral_um or 0) for s in scans if s.family == family)
        if widest_um > 1.2 * columns * lateral_um:
            columns = round(widest_um / lateral_um)
    return Geometry(family, rows, columns, axial_um, lateral_um)


def _common_order(orders: set[tuple[str, ...]]) -> tuple[str, ...]:
    """The longest list of boundaries, provided that it holds each of the others in its order."""
    longest = max(sorted(orders), key=len)
    for names in sorted(orders):
        if tuple(name for name in longest if name in names) != names:
            raise UserError(
                f"Some volumes have the boundaries {', '.join(names)} and others have "
                f"{', '.join(longest)}; neither list holds the other.\n"
                "Train on one kind, or ingest them with matching names."
            )
    return longest


def select_scans(sets: Sequence[VolumeSet]) -> tuple[TrainingData, list[str]]:
    """The train and val B-scans of `sets`, and sentences that count them."""
    dataset = ScanDataset.of(sets)
    train, val = (dataset.subset(dataset.table["split"] == split) for split in ("train", "val"))
    shared = shared_with_train(sets, train.table, val.table)
    data = TrainingData(train, val.subset(~shared), dataset.size)
    tested = sum(int(volumes.table.query("split == 'test'")["scans"].sum()) for volumes in sets)
    notes = [
        f"Fitting on {train.describe()} and validating on {data.val.describe()}. "
        f"The {tested:,} test scans are not read.",
        f"Boundaries: {', '.join(dataset.boundary_names)}. Scans: {dataset.geometry}.",
    ]
    if shared.any():
        notes.append(
            f"Val scans left out for sharing a patient or a scan with train: {shared.sum():,}."
        )
    if not len(data.val):
        notes.append("With no labelled val scan, nothing is validated and the last model is kept.")
    return data, notes
