"""The thickness of layers, along each column of a B-scan."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpc_retina.store.volumes import Volume

MIN_COVERAGE = 0.9
NO_EYE = "the eye is not stated"


class Layer(NamedTuple):
    upper: str
    lower: str

    def __str__(self) -> str:
        return f"{self.upper} to {self.lower}"


class Sector(NamedTuple):
    """A mean thickness, or why there is none."""

    value: float = math.nan
    reason: str = ""


NERVE_FIBRES, INNER_RETINA = Layer("ILM", "NFL/GCL"), Layer("ILM", "IPL/INL")
_CLINICAL = (Layer("NFL/GCL", "IPL/INL"), INNER_RETINA)


def whole_retina(names: Sequence[str]) -> Layer:
    return Layer("ILM", "BM") if {"ILM", "BM"} <= set(names) else Layer(names[0], names[-1])


def layers_of(names: Sequence[str]) -> list[Layer]:
    """The whole retina, each pair of neighbours, and the clinics' sums of ganglion cell layers."""
    if len(names) < 2:
        return []
    clinical = [layer for layer in _CLINICAL if set(layer) <= set(names)]
    return list(dict.fromkeys([whole_retina(names), *map(Layer, names, names[1:]), *clinical]))


def unit_of(volume: Volume) -> str:
    return "um" if volume.spacing.axial_um else "px"


def thickness(volume: Volume, layer: Layer, keep_flagged: bool = False) -> np.ndarray:
    """(scans, columns) in `unit_of(volume)`; NaN where a line is absent, or crosses the other."""
    assert volume.boundaries is not None
    upper, lower = (volume.boundaries[:, volume.boundary_names.index(name)] for name in layer)
    rows = lower.astype(np.float64) - upper
    rows = np.where(
        rows > -0.5, rows.clip(0), np.nan
    )  # rounding lets touching lines cross a little
    if volume.flagged is not None and not keep_flagged:
        rows[volume.flagged] = np.nan
    return rows * (volume.spacing.axial_um or 1)


def sector_mean(values: np.ndarray) -> Sector:
    """Of evenly spread samples, NaN where nothing was measured."""
    share = float(np.isfinite(values).mean()) if values.size else 0.0
    if share < MIN_COVERAGE:
        return Sector(reason=f"only {math.floor(100 * share)}% is measured")
    return Sector(float(np.nanmean(values)))
