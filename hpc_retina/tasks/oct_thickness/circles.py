"""A circle around the optic disc: its profile, and its quadrants and sectors."""

import numpy as np

from hpc_retina.ingest.oct.geometry import degrees_of
from hpc_retina.store.volumes import Volume
from hpc_retina.tasks.oct_thickness.thickness import NO_EYE, Sector, sector_mean

PROFILE_STEP = 5
_ARCS = {
    "temporal": (0, 45),
    "superior": (90, 45),
    "nasal": (180, 45),
    "inferior": (270, 45),
    "temporal_superior": (67.5, 22.5),
    "nasal_superior": (112.5, 22.5),
    "nasal_inferior": (247.5, 22.5),
    "temporal_inferior": (292.5, 22.5),
}
"""Each sector's middle and half its width, in degrees."""
SECTORS = ("whole_circle", *_ARCS)


def _arc(values: np.ndarray, degrees: np.ndarray, middle: float, half: float) -> Sector:
    """A column on the border belongs to both sides, so that neither direction is favoured."""
    return sector_mean(values[:, np.abs((degrees - middle + 180) % 360 - 180) <= half + 1e-3])


def circle_sectors(volume: Volume, values: np.ndarray) -> dict[str, Sector]:
    """The mean thickness of each sector, from (scans, columns) values of one repeated circle."""
    sectors = {"whole_circle": sector_mean(values)}
    degrees = degrees_of(volume)
    for name, arc in _ARCS.items():
        if degrees is None:
            sectors[name] = Sector(reason="the circle's start and direction are not stated")
        elif not volume.laterality and name not in ("superior", "inferior"):
            sectors[name] = Sector(reason=NO_EYE)
        else:
            sectors[name] = _arc(values, degrees, *arc)
    return sectors


def profile(volume: Volume, values: np.ndarray) -> np.ndarray | None:
    """The mean thickness around 0, 5, 10 ... degrees; None if the angles are unknown."""
    if (degrees := degrees_of(volume)) is None or not volume.laterality:
        return None
    half = max(PROFILE_STEP / 2, 180 / len(degrees))
    return np.array([_arc(values, degrees, at, half).value for at in range(0, 360, PROFILE_STEP)])
