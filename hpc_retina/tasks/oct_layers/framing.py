"""Which scans a model can read, and carrying pixels and lines to its scale and back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

_SAME_DEPTH = 0.02
_SAME_WIDTH = 0.2  # a scan of so many degrees is this much wider in one eye than in another
_NARROWEST, _COARSEST = 0.25, 4.0
_MIN_ROWS, _MIN_COLUMNS = 16, 8
_FAMILIES = {"line": "straight", "volume": "straight", "radial": "radial", "circle": "circular"}
_TURNS = {"TINST": (0, -1), "NSTIN": (0.5, -1), "NITSN": (0.5, 1)}


class Unsuitable(Exception):
    """A scan that a model would misread. The text completes "It ...", and gives the next move."""


@dataclass(frozen=True)
class Geometry:
    family: str
    """`straight` for lines and rasters, `radial` or `circular`."""
    rows: int
    columns: int
    axial_um: float | None
    lateral_um: float | None

    @classmethod
    def of(cls, row: Mapping[Any, Any]) -> "Geometry":
        """From a volume's row of its set's table."""
        spacing = [float(row[name]) for name in ("axial_um", "lateral_um")]
        axial_um, lateral_um = (None if math.isnan(um) else um for um in spacing)
        size = int(row["rows"]), int(row["columns"])
        return cls(_FAMILIES[row["pattern"]], *size, axial_um, lateral_um)

    def __str__(self) -> str:
        steps = (f"{um:.3g} µm" if um else "unknown" for um in (self.axial_um, self.lateral_um))
        return f"{self.family}, {self.rows} x {self.columns} px of {' x '.join(steps)}"


class Frame(NamedTuple):
    """A scan at a model's scale. It covers the model's columns from `first` on."""

    rows: int
    columns: int
    first: int
    scan: Geometry

    def pixels(self, bscan: np.ndarray) -> np.ndarray:
        """A float32 image of the scan, resampled with antialiasing."""
        if bscan.shape == (self.rows, self.columns):
            return bscan
        size = self.columns, self.rows
        return np.array(Image.fromarray(bscan).resize(size, Image.Resampling.BILINEAR))

    def lines(self, boundaries: np.ndarray) -> np.ndarray:
        """The scan's (K, columns) boundaries on those pixels. NaN stays NaN."""
        across = _rescaled(np.arange(self.columns), self.scan.columns / self.columns)
        return _rescaled(_sampled(boundaries, across), self.rows / self.scan.rows)

    def restored(self, rows: np.ndarray, spread: np.ndarray, step: int) -> list[np.ndarray]:
        """(K, M) rows and their spread, from every `step`-th column, in the scan's own pixels."""
        across = _rescaled(np.arange(self.scan.columns), self.columns / self.scan.columns) / step
        factor = self.scan.rows / self.rows
        lines = _rescaled(_sampled(rows, across), factor).clip(0, self.scan.rows - 1)
        return [part.astype(np.float32) for part in (lines, _sampled(spread, across) * factor)]


def _rescaled(places: np.ndarray, factor: float) -> np.ndarray:
    """Where pixel centres fall once an image is `factor` times as large."""
    return (places + 0.5) * factor - 0.5


def _sampled(lines: np.ndarray, places: np.ndarray) -> np.ndarray:
    places = places.clip(0, lines.shape[1] - 1)
    left, right = np.floor(places).astype(int), np.ceil(places).astype(int)
    return lines[:, left] * (1 - (places - left)) + lines[:, right] * (places - left)


def columns_in_turn(order: str, columns: int) -> np.ndarray:
    """A scan's columns as models take them: a circle's from temporal through superior."""
    start, way = _TURNS.get(order, (0, 1))
    return (round(start * columns) + way * np.arange(columns)) % columns


def frame_of(scan: Geometry, model: Geometry, step: int = 1) -> Frame:
    """How a model that works on every `step`-th column reads a scan, or else `Unsuitable`.

    A narrower scan is taken to lie in the middle of the model's field. Without spacing, only a
    scan of the model's own size is taken to be at its scale.
    """
    if scan.family != model.family:
        raise Unsuitable(f"has another scan pattern. Train a model on {scan.family} scans")
    unknown = (
        "has another number of {0}, and without the {1} spacing of both it cannot be resampled. "
        "Ingest with the spacing given, or train on scans like it"
    )
    rows, columns = scan.rows, model.columns
    if scan.axial_um and model.axial_um:
        if abs((factor := scan.axial_um / model.axial_um) - 1) > _SAME_DEPTH:
            rows = round(scan.rows * factor)
        if factor > _COARSEST:
            raise Unsuitable("is too coarse in depth. Check its spacing, or train on scans like it")
    elif scan.rows != model.rows:
        raise Unsuitable(unknown.format("rows", "axial"))
    if scan.lateral_um and model.lateral_um:
        share = scan.columns * scan.lateral_um / (model.columns * model.lateral_um)
        least = 1 - _SAME_WIDTH if scan.family == "circular" else _NARROWEST
        if not least <= share <= 1 + _SAME_WIDTH:
            raise Unsuitable(
                f"is {share:.2g} times as long. Check its spacing, or train on scans like it"
            )
        if share < 1 - _SAME_WIDTH:
            columns = round(model.columns * share)
    elif scan.columns != model.columns and scan.family != "circular":
        raise Unsuitable(unknown.format("columns", "lateral"))
    if min(rows, scan.rows) < _MIN_ROWS or min(columns, scan.columns) < _MIN_COLUMNS:
        raise Unsuitable("is too small to hold a retina. Check its spacing")
    return Frame(rows, columns, (model.columns - columns) // 2 // step * step, scan)
