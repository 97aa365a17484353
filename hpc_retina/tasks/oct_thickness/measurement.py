"""Everything that is measured in one volume, as the rows of an assessment's tables."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from hpc_retina.store.volumes import Volume
from hpc_retina.tasks.oct_thickness import agreement, circles, etdrs
from hpc_retina.tasks.oct_thickness.etdrs import Place, Raster
from hpc_retina.tasks.oct_thickness.thickness import (
    Layer,
    Sector,
    layers_of,
    thickness,
    unit_of,
    whole_retina,
)

Centre = Place | Literal["detect", "middle"]
Row = dict[str, Any]

SECTORS = (*etdrs.SECTORS, *circles.SECTORS)


@dataclass
class Thicknesses:
    rows: list[Row] = field(default_factory=list)
    """One for each layer, of which the first is the whole retina."""
    shapes: dict[str, np.ndarray] = field(default_factory=dict)
    """Each layer's map around the fovea or profile around the disc, if its sides are known."""


def measure_thickness(volume: Volume, centre: Centre, keep_flagged: bool) -> Thicknesses:
    layers = layers_of(volume.boundary_names)
    if not layers:
        return Thicknesses([{"empty_because": "it has no pair of boundaries"}])
    maps = {layer: thickness(volume, layer, keep_flagged) for layer in layers}
    all_flagged = volume.flagged is not None and volume.flagged.all() and not keep_flagged
    raster, fovea, obstacle = _grid(volume, maps, centre)
    result = Thicknesses()
    for layer, values in maps.items():
        sectors, shape = dict[str, Sector](), None
        if volume.pattern == "circle":
            sectors, shape = circles.circle_sectors(volume, values), circles.profile(volume, values)
        elif raster and fovea:
            sectors = etdrs.etdrs_sectors(raster, values, fovea)
            if raster.laterality and raster.upright:
                shape = etdrs.centred_map(raster, values, fovea)
        if shape is not None and np.isfinite(shape).any():
            result.shapes[str(layer)] = shape
        measured = values[np.isfinite(values)]
        row: Row = {
            "layer": str(layer),
            "unit": unit_of(volume),
            "mean": float(measured.mean()) if measured.size else math.nan,
            "measured_share": measured.size / values.size,
            **{name: sector.value for name, sector in sectors.items()},
            "empty_because": "every B-scan is flagged"
            if all_flagged
            else obstacle or _reasons(sectors),
        }
        if fovea:
            source = {"detect": "detected", "middle": "middle"}.get(str(centre), "given")
            row |= {"fovea": source, "fovea_scan": fovea.scan, "fovea_column": fovea.column}
        if volume.pattern == "circle" and volume.spacing.lateral_um:
            row["diameter_mm"] = volume.spacing.lateral_um * volume.shape[2] / math.pi / 1000
        result.rows.append(row)
    return result


def _grid(
    volume: Volume, maps: Mapping[Layer, np.ndarray], centre: Centre
) -> tuple[Raster | None, Place | None, str]:
    """Where the ETDRS grid lies, or what prevents one."""
    if volume.pattern != "volume":
        return None, None, "" if volume.pattern == "circle" else "sectors need a raster or a circle"
    if not (raster := Raster.of(volume)):
        return None, None, "the lateral spacing or the distance between B-scans is unknown"
    if raster.between_um >= etdrs.WIDEST_GAP_UM + 1:
        return None, None, f"its B-scans are over {etdrs.WIDEST_GAP_UM} um apart"
    if isinstance(centre, Place):
        return raster, centre, ""
    if centre == "middle":
        return raster, raster.middle, ""
    whole = whole_retina(volume.boundary_names)
    if fovea := etdrs.find_fovea(raster, maps, whole):
        return raster, fovea, ""
    share = np.isfinite(maps[whole]).mean()
    if share <= 0.5:
        return raster, None, f"only {share:.0%} of the volume is measured"
    hidden = volume.flagged is not None and np.isnan(maps[whole][volume.flagged]).any()
    where = " in the unflagged B-scans" if hidden else ""
    return raster, None, f"no foveal pit was found{where} (see --fovea)"


def _reasons(sectors: Mapping[str, Sector]) -> str:
    names = defaultdict(list)
    for name, sector in sectors.items():
        if sector.reason:
            names[sector.reason].append(name)
    return "; ".join(f"{', '.join(own)}: {reason}" for reason, own in names.items())


def shared_boundaries(volume: Volume, labels: Volume) -> list[str]:
    return [name for name in volume.boundary_names if name in labels.boundary_names]


def measure_errors(volume: Volume, labels: Volume) -> tuple[list[Row], list[float]]:
    """Rows for each boundary and layer that both have by name, and each scan's unsigned error.

    The lines of `volume` are compared with the first of `labels` unless they are the same, and so
    are those of a second grader.
    """
    names, rows = shared_boundaries(volume, labels), []
    per_scan = [math.nan] * volume.shape[0]

    def chosen(lines: np.ndarray, owner: Volume) -> np.ndarray:
        return lines[:, [owner.boundary_names.index(name) for name in names]]

    if not names or volume.boundaries is None or labels.boundaries is None:
        return [], per_scan
    drawn, compared = chosen(labels.boundaries, labels), {}
    if volume is not labels:
        compared[f"model against {labels.drawn_by}"] = found = (
            chosen(volume.boundaries, volume),
            drawn,
        )
        per_scan = agreement.scan_errors(*found)
    if labels.second_boundaries is not None:
        second = chosen(labels.second_boundaries, labels)
        # What only the first grader drew is no mistake of the second's.
        compared["second grader against grader"] = second, np.where(np.isnan(second), np.nan, drawn)
    axial_um = volume.spacing.axial_um or math.nan
    for comparison, (lines, truth) in compared.items():
        for record in agreement.boundary_errors(lines, truth, names):
            in_um = {
                f"{kind}_um": record[f"{kind}_px"] * axial_um for kind in ("signed", "unsigned")
            }
            rows.append({"comparison": comparison, **record, **in_um})
        for layer, dice in agreement.layer_dice(lines, truth, names).items():
            rows.append({"comparison": comparison, "layer": layer, "dice": dice})
    return rows, per_scan


def roughness(volume: Volume) -> np.ndarray:
    """(scans,): the largest step of any line between columns, in rows."""
    assert volume.boundaries is not None
    return np.asarray(np.nan_to_num(np.abs(np.diff(volume.boundaries))).max(axis=(1, 2)))
