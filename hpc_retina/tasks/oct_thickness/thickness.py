"""The thickness of retinal layers, along each column of a B-scan."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpc_retina.store.volumes import Volume

MIN_COVERAGE = 0.9
"""The share of a sector that must be measured."""
NO_EYE = "the eye is not stated"


class Layer(NamedTuple):
    """The tissue between two boundaries."""

    upper: str
    lower: str

    def __str__(self) -> str:
        return f"{self.upper} to {self.lower}"


class Sector(NamedTuple):
    """A sector's mean thickness, or the reason why it has none."""

    value: float = math.nan
    reason: str = ""


class ThicknessMap(NamedTuple):
    """One layer's thickness in each column of each B-scan."""

    values: np.ndarray
    """(scans, columns), in `unit_of(volume)`; NaN where it is not measured."""
    fillable: np.ndarray
    """bool (scans, columns): the gaps that may be interpolated from neighbouring B-scans.

    They are the B-scans that are left out whole, or have no lines. A column in which a boundary
    is not seen is never filled, as that would put retina into a hole.
    """


NERVE_FIBRES = Layer("ILM", "NFL/GCL")
INNER_RETINA = Layer("ILM", "IPL/INL")
_GANGLION_CELL_LAYERS = (Layer("NFL/GCL", "IPL/INL"), INNER_RETINA)


def whole_retina(names: Sequence[str]) -> Layer:
    """From ILM to BM, or else from the first of these boundaries to the last."""
    return Layer("ILM", "BM") if {"ILM", "BM"} <= set(names) else Layer(names[0], names[-1])


def layers_of(names: Sequence[str]) -> list[Layer]:
    """The whole retina, each pair of neighbouring boundaries, and the clinic's GCIPL and GCC."""
    if len(names) < 2:
        return []
    clinical = [layer for layer in _GANGLION_CELL_LAYERS if set(layer) <= set(names)]
    return list(dict.fromkeys([whole_retina(names), *map(Layer, names, names[1:]), *clinical]))


def unit_of(volume: Volume) -> str:
    """`um`, or `px` if the axial spacing is unknown."""
    return "um" if volume.spacing.axial_um else "px"


def thickness_map(volume: Volume, layer: Layer) -> ThicknessMap:
    """A layer is not measured in a flagged B-scan, or where its lines are absent or cross."""
    assert volume.boundaries is not None
    upper, lower = (volume.boundaries[:, volume.boundary_names.index(name)] for name in layer)
    rows = lower.astype(np.float64) - upper
    # Rounding lets lines that touch cross a little.
    rows = np.where(rows > -0.5, rows.clip(0), np.nan)
    fillable = np.repeat(np.isnan(rows).all(axis=1, keepdims=True), rows.shape[1], axis=1)
    if volume.flagged is not None:
        fillable[volume.flagged] |= np.isfinite(rows[volume.flagged])
        rows[volume.flagged] = np.nan
    return ThicknessMap(rows * (volume.spacing.axial_um or 1), fillable)


def sector_mean(values: np.ndarray, min_coverage: float = MIN_COVERAGE) -> Sector:
    """The mean of evenly spread samples, which are NaN where nothing was measured."""
    share = float(np.isfinite(values).mean()) if values.size else 0.0
    if share < min_coverage:
        return Sector(reason=f"only {math.floor(100 * share)}% is measured")
    return Sector(float(np.nanmean(values)))
