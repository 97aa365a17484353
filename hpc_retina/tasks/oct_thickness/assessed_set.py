"""The set that is assessed, and the set that holds its B-scans and labels."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from hpc_retina.errors import UserError
from hpc_retina.store.volumes import SEEN_BY_MODEL, Volume, VolumeSet


class AssessedSet:
    """A segmentation or a set of labelled scans. A position is an index of `lines.table`."""

    def __init__(
        self, path: Path, where: Mapping[str, Sequence[str]], reference: Path | None
    ) -> None:
        self.lines = VolumeSet(path, where)
        self._reference = reference
        if not self.lines.table["labelled_scans"].any() and self.lines.kind == "volumes":
            raise UserError(
                f"{path} has no boundaries to measure.\n"
                "Run `hpc-retina segment` on it, and assess the result."
            )
        if self.lines.kind == "volumes" and reference:
            raise UserError(f"{path} is not a segmentation. Leave out --reference.")

    @cached_property
    def unfiltered(self) -> VolumeSet:
        """The whole set, whatever `--where` selects."""
        return VolumeSet(self.lines.path)

    @cached_property
    def scans(self) -> VolumeSet | None:
        """The set with the B-scans and any labels, if it can be found."""
        if self.lines.kind == "volumes":
            return self.lines
        if self._reference:
            return VolumeSet(self._reference).require("volumes")
        return self.lines.source()

    @cached_property
    def scan_positions(self) -> dict[int, int]:
        """For each volume that `scans` holds too, its position there."""
        if not self.scans:
            return {}
        keys = ["id", "fingerprint", "scans", "rows", "columns"]
        ours = self.lines.table.reindex(columns=keys).reset_index()
        theirs = self.scans.table.reindex(columns=keys).reset_index()
        pairs = ours.merge(theirs, on=keys)
        if pairs.empty:
            raise UserError(
                f"{self.scans.path} holds none of the scans of {self.lines.path}.\n"
                "Give the set that was segmented as --reference."
            )
        return dict(zip(pairs["index_x"], pairs["index_y"], strict=True))

    @cached_property
    def seen_ids(self) -> set[str]:
        """The volumes of every patient of whom the model was trained or validated on a scan."""
        if SEEN_BY_MODEL not in self.lines.table:
            return set()
        segmented = self.unfiltered.table
        seen = set(segmented["id"][segmented[SEEN_BY_MODEL]])
        # A reference that was ingested again may group the same scans into other patients.
        for table in [segmented, self.scans.table] if self.scans else [segmented]:
            patients = table["patient"][table["id"].isin(seen)]
            seen |= set(table["id"][table["patient"].isin(patients)])
        return seen

    def volume(self, position: int) -> Volume:
        """With its B-scans only if the lines are a scanner's, which are checked against them."""
        from_scanner = self.lines.table.at[position, "drawn_by"] == "scanner"
        return self.lines.volume(position, bscans=bool(from_scanner))

    def labels(self, position: int, volume: Volume) -> Volume | None:
        """The labelled volume that `volume` is scored against, which can be itself."""
        if self.scans is self.lines:
            return volume
        if not self.scans or (there := self.scan_positions.get(position)) is None:
            return None
        has_lines = self.scans.table.at[there, "labelled_scans"]
        return self.scans.volume(there, bscans=False) if has_lines else None

    def bscan(self, position: int, scan: int) -> Volume:
        """One B-scan with its labels, as a volume of one."""
        assert self.scans
        return self.scans.scan(self.scan_positions[position], scan)
