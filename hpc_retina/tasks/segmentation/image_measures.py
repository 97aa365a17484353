"""One photograph's row of measures, from its masks of vessels, lesions and the optic disc."""

import math
from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from hpc_retina.config.masks import MaskKind
from hpc_retina.metrics.classification import ratio
from hpc_retina.metrics.segmentation import as_mask
from hpc_retina.tasks.segmentation.vessel_measures import (
    EIGHT_NEIGHBOURS,
    Disc,
    Measures,
    field_width,
    measure_vessels,
)

_DISC_MEASURES = ("disc_x_fw", "disc_y_fw", "disc_diameter_fw", "eye_side")

# These lengths are in field widths.
_MIN_DISC, _MAX_DISC = 0.025, 0.4
_RIM = 0.01
_MIN_DISC_OFFSET = 0.12
"""A disc that is nearer to the middle than this says nothing about the eye's side."""
_MAX_SHARE_AT_RIM = 0.03


def measure_masks(
    masks: Mapping[str, np.ndarray], kinds: Mapping[str, MaskKind], fov: np.ndarray
) -> Measures:
    """The measures of one photograph's `masks`, bool or uint8 probabilities, inside its `fov`."""
    vessel_names = [name for name in masks if kinds[name] == "vessels"]
    disc_name = next((name for name in masks if kinds[name] == "disc" and not _is_cup(name)), None)
    measures, disc = Measures(), None
    no_disc = "there is no optic disc mask (segment with builtin:lesions too)"
    if disc_name:
        disc = _measure_disc(measures, as_mask(masks[disc_name]) & fov, fov)
        no_disc = measures.reasons.get("disc_diameter_fw", "")
    diameter = disc.diameter if disc and not no_disc else math.nan

    def add(name: str, value: float, reason_if_empty: str) -> None:
        measures.values[name] = value
        if math.isnan(value):
            measures.reasons[name] = reason_if_empty

    for name in vessel_names:
        prefix = "" if name == "vessels" or len(vessel_names) == 1 else f"{name}_"
        vessels = measure_vessels(masks[name], fov, disc)
        if not disc:
            vessels.reasons["disc_connected_share"] = no_disc
        for key, value in vessels.values.items():
            add(prefix + key, float(value), vessels.reasons.get(key, ""))
        calibre = float(vessels.values["vessel_calibre_fw"]) * field_width(fov) / diameter
        add(
            f"{prefix}vessel_calibre_dd", calibre, vessels.reasons.get("vessel_calibre_fw", no_disc)
        )
    for name in (name for name in masks if name not in (disc_name, *vessel_names)):
        mask = as_mask(masks[name]) & fov
        area = np.count_nonzero(mask)
        measures.values[f"{name}_count"] = ndimage.label(mask, EIGHT_NEIGHBOURS)[1]
        add(f"{name}_field_share", ratio(area, np.count_nonzero(fov)), "the field of view is empty")
        add(f"{name}_area_da", area / (math.pi * diameter**2 / 4), no_disc)
    return measures


def _is_cup(name: str) -> bool:
    return "cup" in name or "oc" in name.split("_")


def _measure_disc(measures: Measures, mask: np.ndarray, fov: np.ndarray) -> Disc | None:
    """Add the disc's measures. The disc is the largest piece of `mask`, if its size is credible."""
    pieces, count = ndimage.label(mask)
    if not count:
        measures.leave_empty(_DISC_MEASURES, "no optic disc was found")
        return None
    piece = ndimage.binary_fill_holes(pieces == 1 + np.bincount(pieces.ravel())[1:].argmax())
    rows, columns = piece.nonzero()
    disc, width = (
        Disc(rows.mean(), columns.mean(), math.sqrt(4 * len(rows) / math.pi)),
        field_width(fov),
    )
    if not _MIN_DISC <= disc.diameter / width <= _MAX_DISC:
        measures.leave_empty(_DISC_MEASURES, "what was found is not the size of an optic disc")
        return None
    middle_column, middle_row = (np.flatnonzero(fov.any(axis))[[0, -1]].mean() for axis in (0, 1))
    x, y = (disc.column - middle_column) / width, (disc.row - middle_row) / width
    side = "right" if x > 0 else "left"
    measures.values |= dict(zip(_DISC_MEASURES, (x, y, disc.diameter / width, side), strict=True))
    if abs(x) < max(_MIN_DISC_OFFSET, abs(y)):
        measures.leave_empty(["eye_side"], "the optic disc is not to one side of the field")
    inner = ndimage.minimum_filter(fov, 2 * math.ceil(_RIM * width) + 1, mode="constant")
    if np.mean(~inner[piece]) > _MAX_SHARE_AT_RIM:
        measures.leave_empty(["disc_diameter_fw"], "the edge of the field cuts the optic disc")
    return disc
