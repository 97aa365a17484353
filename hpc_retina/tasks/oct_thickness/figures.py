"""Thickness maps, profiles and errors, as figures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpc_retina.report.page import save_pdf
from hpc_retina.store.volumes import Volume
from hpc_retina.tasks.oct_thickness.circles import PROFILE_STEP
from hpc_retina.tasks.oct_thickness.cohort import Moments
from hpc_retina.tasks.oct_thickness.etdrs import MAP_STEP_UM, RADII_UM, Place, Raster
from hpc_retina.tasks.oct_thickness.measurement import Row
from hpc_retina.tasks.oct_thickness.thickness import thickness_map, whole_retina

UNITS = {"um": "µm", "px": "pixels"}
_COLOURS = ("#0072b2", "#999999", "#e69f00")
_TURN = np.linspace(0, 2 * np.pi, 121)


def _panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(columns * size[0], rows * size[1]), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def _grid_lines() -> list[np.ndarray]:
    """The ETDRS grid's rings and spokes, each (2, points) in micrometres."""
    rings = [radius * np.stack([np.cos(_TURN), np.sin(_TURN)]) for radius in RADII_UM]
    reach = np.array([RADII_UM[0], RADII_UM[-1]]) / math.sqrt(2)
    return rings + [np.stack([x * reach, y * reach]) for x in (-1, 1) for y in (-1, 1)]


def mean_maps(layers: Mapping[str, Moments], unit: str) -> Figure:
    """The cohort's mean map of each layer, under the ETDRS grid."""
    figure, panels = _panels(len(layers), 4, (2.7, 2.3))
    edge = RADII_UM[-1] + MAP_STEP_UM / 2
    for axes, (layer, moments) in zip(panels, layers.items(), strict=True):
        shown = axes.imshow(moments.mean, extent=(-edge, edge, -edge, edge))
        for line in _grid_lines():
            axes.plot(*line, "white", linewidth=0.6)
        axes.set_title(f"{layer}\n(n = {moments.count.max():.0f})", fontsize=9, parse_math=False)
        axes.set_xticks([-RADII_UM[-1], RADII_UM[-1]], ["T", "N"])
        axes.set_yticks([-RADII_UM[-1], RADII_UM[-1]], ["I", "S"])
        figure.colorbar(shown, label=UNITS[unit], shrink=0.7, format="{x:.4g}")
    return figure


def volume_maps(volumes: Sequence[tuple[Row, Volume]]) -> Figure:
    """The whole retina of single volumes, by scan and column, so that a fovea can be read off."""
    figure, panels = _panels(len(volumes), 4, (2.9, 2.5))
    for axes, (row, volume) in zip(panels, volumes, strict=True):
        unflagged = replace(volume, flagged=None)
        values = thickness_map(unflagged, whole_retina(volume.boundary_names)).values
        raster = Raster.of(volume)
        upwards = raster and raster.axes[1, 0] < 0
        shown = axes.imshow(
            values, aspect="auto", origin="lower" if upwards else "upper", interpolation="nearest"
        )
        axes.autoscale(False)
        if raster and "fovea" in row:
            for line in _grid_lines():
                scans, columns = raster.indices(
                    Place(row["fovea_scan"], row["fovea_column"]), *line
                )
                axes.plot(columns, scans, "white", linewidth=0.6)
        for scan in np.flatnonzero(() if volume.flagged is None else volume.flagged):
            axes.axhspan(scan - 0.5, scan + 0.5, 0, 0.04, color="red", linewidth=0)
        axes.set_title(
            f"{volume.id[-32:]}\n{row['eye'] or 'unknown'} eye", fontsize=8, parse_math=False
        )
        axes.set(xlabel="column", ylabel="scan")
        figure.colorbar(shown, label=UNITS[row["unit"]], shrink=0.8)
    return figure


def profiles(layers: Mapping[str, Moments], unit: str) -> Figure:
    """The cohort's mean and standard deviation of each layer around the disc."""
    figure, panels = _panels(len(layers), 3, (3.5, 2.2))
    degrees = np.arange(0, 361, PROFILE_STEP)
    for axes, (layer, moments) in zip(panels, layers.items(), strict=True):
        mean, sd = (np.append(values, values[0]) for values in (moments.mean, moments.sd))
        axes.fill_between(degrees, mean - sd, mean + sd, color=_COLOURS[0], alpha=0.2, linewidth=0)
        axes.plot(degrees, mean, _COLOURS[0])
        axes.set_title(f"{layer} (n = {moments.count.max():.0f})", fontsize=9, parse_math=False)
        axes.set_xticks(range(0, 361, 90), "TSNIT")
        axes.set(xlim=(0, 360), ylim=(0, None), ylabel=UNITS[unit])
    return figure


def errors(comparisons: Mapping[str, Any]) -> Figure:
    """The mean unsigned error of each boundary, with a bar for each comparison."""
    figure, (axes,) = _panels(1, 1, (9, 3))
    names = list(
        dict.fromkeys(name for result in comparisons.values() for name in result["boundaries"])
    )
    width = 0.8 / len(comparisons)
    for number, (comparison, result) in enumerate(comparisons.items()):
        estimates = [result["boundaries"].get(name, {}).get("unsigned_px", {}) for name in names]
        value, low, high = (
            np.array([bar.get(key) for bar in estimates], float) for key in ("value", "low", "high")
        )
        places = np.arange(len(names)) + (number + 0.5) * width - 0.4
        axes.bar(places, value, width, color=_COLOURS[number], label=comparison)
        axes.vlines(places, low, high, "black", linewidth=1)
    axes.set_xticks(range(len(names)), names, parse_math=False)
    axes.set_ylabel("mean unsigned error (px)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def save_pictures(pictures: Sequence[np.ndarray], captions: Sequence[str], pdf: Path) -> None:
    """Write a gallery of B-scans as one PDF page."""
    figure, panels = _panels(len(pictures), 2, (5, 2.6))
    for axes, picture, caption in zip(panels, pictures, captions, strict=True):
        axes.imshow(picture, interpolation="none")
        axes.set_title(caption[-80:], fontsize=8, parse_math=False)
        axes.set_axis_off()
    save_pdf(figure, pdf)
