"""The thickness of one volume's layers, as rows of `thickness.csv`."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from hpc_retina.store.volumes import Volume
from hpc_retina.tasks.oct_thickness import circles, etdrs
from hpc_retina.tasks.oct_thickness.etdrs import Place, Raster
from hpc_retina.tasks.oct_thickness.thickness import (
    Layer,
    Sector,
    ThicknessMap,
    layers_of,
    thickness_map,
    unit_of,
    whole_retina,
)

Centre = Place | Literal["detect", "middle"]
"""Where the ETDRS grid is centred."""
Row = dict[str, Any]

SECTORS = (*etdrs.SECTORS, *circles.SECTORS)


@dataclass
class Thicknesses:
    """What is measured in one volume."""

    rows: list[Row] = field(default_factory=list)
    """One for each layer, of which the first is the whole retina."""
    maps: dict[str, np.ndarray] = field(default_factory=dict)
    """Each layer's map around the fovea or profile around the disc, if its sides are known."""


class _Grid(NamedTuple):
    raster: Raster
    fovea: Place


def measure_thickness(volume: Volume, centre: Centre = "detect") -> Thicknesses:
    """Measure every layer, leaving out flagged B-scans and columns in which a line is absent."""
    layers = layers_of(volume.boundary_names)
    if not layers:
        return Thicknesses([{"empty_because": "it has no pair of boundaries"}])
    maps = {layer: thickness_map(volume, layer) for layer in layers}
    grid, obstacle = _place_grid(volume, maps, centre)
    if volume.flagged is not None and volume.flagged.all():
        obstacle = "every B-scan is flagged"
    result = Thicknesses()
    for layer, thickness in maps.items():
        measured = thickness.values[np.isfinite(thickness.values)]
        row: Row = {
            "layer": str(layer),
            "unit": unit_of(volume),
            "mean": float(measured.mean()) if measured.size else math.nan,
            "measured_share": measured.size / thickness.values.size,
        }
        sectors: dict[str, Sector] = {}
        layer_map = None
        if volume.pattern == "circle":
            sectors = circles.circle_sectors(volume, thickness.values)
            layer_map = circles.profile(volume, thickness.values)
            if volume.spacing.lateral_um:
                row["diameter_mm"] = volume.spacing.lateral_um * volume.shape[2] / math.pi / 1000
        elif grid:
            sectors, layer_map, row["centre_measured_share"] = etdrs.measure_grid(*grid, thickness)
            row |= etdrs.sector_volumes(sectors) if row["unit"] == "um" else {}
            row |= {
                "fovea": {"detect": "detected", "middle": "middle"}.get(str(centre), "given"),
                "fovea_scan": grid.fovea.scan,
                "fovea_column": grid.fovea.column,
            }
        if layer_map is not None and np.isfinite(layer_map).any():
            result.maps[str(layer)] = layer_map.astype(np.float32)
        row |= {name: sector.value for name, sector in sectors.items()}
        result.rows.append(row | {"empty_because": obstacle or _reasons(sectors)})
    return result


def _place_grid(
    volume: Volume, maps: Mapping[Layer, ThicknessMap], centre: Centre
) -> tuple[_Grid | None, str]:
    """Where the ETDRS grid lies, or the reason why there is none."""
    if volume.pattern != "volume":
        return None, "" if volume.pattern == "circle" else "sectors need a raster or a circle"
    if not (raster := Raster.of(volume)):
        return None, "the lateral spacing or the distance between B-scans is unknown"
    if raster.between_um >= etdrs.MAX_GAP_UM + 1:
        return None, f"its B-scans are over {etdrs.MAX_GAP_UM} um apart"
    if isinstance(centre, Place):
        return _Grid(raster, centre), ""
    if centre == "middle":
        return _Grid(raster, raster.middle), ""
    whole = whole_retina(volume.boundary_names)
    if fovea := etdrs.find_fovea(raster, maps, whole):
        return _Grid(raster, fovea), ""
    share = np.isfinite(maps[whole].values).mean()
    if share <= 0.5:
        return None, f"only {share:.0%} of the volume is measured"
    where = (
        " in the unflagged B-scans" if volume.flagged is not None and volume.flagged.any() else ""
    )
    return None, f"no foveal pit was found{where} (see --fovea)"


def _reasons(sectors: Mapping[str, Sector]) -> str:
    """Why sectors are empty, with those of one reason together."""
    by_reason = defaultdict(list)
    for name, sector in sectors.items():
        if sector.reason:
            by_reason[sector.reason].append(name)
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())
