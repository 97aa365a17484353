"""Which scans a model can read, and carrying pixels and lines to its scale and back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

_AXIAL_TOLERANCE = 0.02
_LENGTH_TOLERANCE = 0.2  # a scan of so many degrees is this much longer in one eye than in another
_MIN_LENGTH_SHARE = 0.25
_MAX_AXIAL_FACTOR = 4.0
_MIN_ROWS, _MIN_COLUMNS = 16, 8
# Where no spacing is known, these size the checks and the simulated lesions. No result is in them.
_TYPICAL_AXIAL_UM, _TYPICAL_LATERAL_UM = 3.9, 11.5
_FAMILIES = {"line": "straight", "volume": "straight", "radial": "radial", "circle": "circular"}
_TURNS = {"TINST": (0, -1), "NSTIN": (0.5, -1), "NITSN": (0.5, 1)}


class Unsuitable(Exception):
    """A scan that a model would misread. The text completes "It ...", and gives the next move."""


@dataclass(frozen=True)
class Geometry:
    """The pattern, size and spacing of a B-scan, or of the scans that a model was trained on."""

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
    axial_um: float
    """The height of these pixels, or a typical one if it is unknown."""
    lateral_um: float
    """Their width, likewise."""
    step: int
    """The model seeks boundaries in every so many columns."""

    @property
    def pitch_um(self) -> float:
        """The distance between those columns."""
        return self.lateral_um * self.step

    @property
    def resamples(self) -> bool:
        return (self.rows, self.columns) != (self.scan.rows, self.scan.columns)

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

    def restored(
        self, rows: np.ndarray, spread: np.ndarray, seen: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Three (K, M) arrays of every `step`-th column, in the scan's own pixels.

        A column between two is seen only if both are.
        """
        across = _rescaled(np.arange(self.scan.columns), self.columns / self.scan.columns)
        across /= self.step
        factor = self.scan.rows / self.rows
        lines = _rescaled(_sampled(rows, across), factor).clip(0, self.scan.rows - 1)
        spread = _sampled(spread, across) * factor
        return lines.astype(np.float32), spread.astype(np.float32), _sampled(~seen, across) == 0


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

    A narrower scan is taken to lie in the middle of the model's field.
    """
    if scan.family != model.family:
        raise Unsuitable(f"has another scan pattern. Train a model on {scan.family} scans")
    rows, columns = _rows_at_scale(scan, model), _columns_at_scale(scan, model)
    if min(rows, scan.rows) < _MIN_ROWS or min(columns, scan.columns) < _MIN_COLUMNS:
        raise Unsuitable("is too small to hold a retina. Check its spacing")
    axial_um = model.axial_um or scan.axial_um or _TYPICAL_AXIAL_UM
    lateral_um = model.lateral_um or _TYPICAL_LATERAL_UM
    if scan.lateral_um:
        lateral_um = scan.lateral_um * scan.columns / columns
    first = (model.columns - columns) // 2 // step * step
    return Frame(rows, columns, first, scan, axial_um, lateral_um, step)


def _rows_at_scale(scan: Geometry, model: Geometry) -> int:
    if scan.axial_um and model.axial_um:
        factor = scan.axial_um / model.axial_um
        if factor > _MAX_AXIAL_FACTOR:
            raise Unsuitable("is too coarse in depth. Check its spacing, or train on scans like it")
        return scan.rows if abs(factor - 1) <= _AXIAL_TOLERANCE else round(scan.rows * factor)
    if scan.rows == model.rows:
        return scan.rows
    remedies = []
    if not scan.axial_um:
        remedies.append("ingest it again with --axial-um")
    if not model.axial_um:
        remedies.append("train the model on scans that were ingested with --axial-um")
    lacking = "the model" if scan.axial_um else "the scan"
    raise Unsuitable(
        f"has another number of rows and cannot be resampled, because {lacking} has no axial "
        f"spacing. To read it, {' and '.join(remedies)}"
    )


def _columns_at_scale(scan: Geometry, model: Geometry) -> int:
    if scan.lateral_um and model.lateral_um:
        share = scan.columns * scan.lateral_um / (model.columns * model.lateral_um)
        least = 1 - _LENGTH_TOLERANCE if scan.family == "circular" else _MIN_LENGTH_SHARE
        if not least <= share <= 1 + _LENGTH_TOLERANCE:
            raise Unsuitable(
                f"is {share:.2g} times as long. Check its spacing, or train on scans like it"
            )
        return round(model.columns * share) if share < 1 - _LENGTH_TOLERANCE else model.columns
    if scan.family == "circular":
        return model.columns
    # Layers run across a scan, so a wrong lateral scale changes little and enters no thickness.
    columns = scan.columns
    if scan.lateral_um and scan.lateral_um > (1 + _LENGTH_TOLERANCE) * _TYPICAL_LATERAL_UM:
        columns = round(columns * scan.lateral_um / _TYPICAL_LATERAL_UM)
    return min(columns, model.columns)
