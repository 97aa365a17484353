"""One photograph's row of measures, from its masks of vessels, lesions and the optic disc."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from hpc_retina.config.masks import MaskKind
from hpc_retina.metrics.segmentation import as_mask
from hpc_retina.tasks.segmentation.vessel_measures import (
    EIGHT_NEIGHBOURS,
    Disc,
    Measures,
    field_width,
    measure_vessels,
)

EMPTY_REASONS = "empty_reasons"
_DISC_MEASURES = ("disc_x_fw", "disc_y_fw", "disc_diameter_fw", "eye_side")

# These lengths are in field widths.
_MIN_DISC, _MAX_DISC = 0.025, 0.4
_RIM = 0.01
_MIN_DISC_OFFSET = 0.12
"""A disc that is nearer to the middle than this says nothing about the eye's side."""
_MAX_SHARE_AT_RIM = 0.03


def measure_image(
    masks: Mapping[str, np.ndarray], kinds: Mapping[str, MaskKind], fov: np.ndarray
) -> dict[str, float | str]:
    """The measures of `masks`, which are bool or uint8 probabilities, inside the bool `fov`.

    A measure that cannot be taken is NaN, and the last value, `EMPTY_REASONS`, says why.
    """
    named = {
        kind: [name for name in masks if kinds[name] == kind]
        for kind in ("vessels", "disc", "lesion", "other")
    }
    disc_name = next((name for name in named["disc"] if not _is_cup(name)), None)
    measures, disc = Measures(), None
    if disc_name:
        disc = _measure_disc(measures, as_mask(masks[disc_name]) & fov, fov)
    no_disc = measures.reasons.get("disc_diameter_fw", "")
    if not disc_name:
        no_disc = "the set has no optic disc mask (segment it with builtin:lesions too)"

    def add_with_disc(name: str, value: float, power: int, unit: float = 1) -> None:
        """`value` over the `power` of the disc's diameter, both in pixels."""
        if no_disc or not disc:
            measures.leave_empty([name], no_disc)
        else:
            measures.values[name] = value / (unit * disc.diameter**power)

    for name in named["vessels"]:
        prefix = "" if name == "vessels" or len(named["vessels"]) == 1 else f"{name}_"
        vessels = measure_vessels(masks[name], fov, disc)
        measures.values |= {prefix + key: value for key, value in vessels.values.items()}
        measures.reasons |= {prefix + key: reason for key, reason in vessels.reasons.items()}
        if not disc:
            measures.leave_empty([f"{prefix}disc_connected_share"], no_disc)
        if reason := vessels.reasons.get("vessel_calibre_fw"):
            measures.leave_empty([f"{prefix}vessel_calibre_dd"], reason)
        else:
            pixels = float(vessels.values["vessel_calibre_fw"]) * field_width(fov)
            add_with_disc(f"{prefix}vessel_calibre_dd", pixels, power=1)
    for name in [*named["lesion"], *named["other"], *filter(_is_cup, named["disc"])]:
        mask = as_mask(masks[name]) & fov
        area = np.count_nonzero(mask)
        if kinds[name] != "disc":
            measures.values[f"{name}_count"] = ndimage.label(mask, EIGHT_NEIGHBOURS)[1]
        measures.values[f"{name}_field_share"] = area / max(np.count_nonzero(fov), 1)
        add_with_disc(f"{name}_area_da", area, power=2, unit=math.pi / 4)
    return {**measures.values, EMPTY_REASONS: _describe_reasons(measures.reasons)}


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
    middle_column, middle_row = (fov.any(axis).nonzero()[0][[0, -1]].mean() for axis in (0, 1))
    x, y = (disc.column - middle_column) / width, (disc.row - middle_row) / width
    side = "right" if x > 0 else "left"
    measures.values |= dict(zip(_DISC_MEASURES, (x, y, disc.diameter / width, side), strict=True))
    if abs(x) < max(_MIN_DISC_OFFSET, abs(y)):
        measures.leave_empty(["eye_side"], "the optic disc is not to one side of the field")
    inner = ndimage.minimum_filter(fov, 2 * math.ceil(_RIM * width) + 1, mode="constant")
    if np.mean(~inner[piece]) > _MAX_SHARE_AT_RIM:
        measures.leave_empty(["disc_diameter_fw"], "the edge of the field cuts the optic disc")
    return disc


def _describe_reasons(reasons: Mapping[str, str]) -> str:
    columns = defaultdict(list)
    for name, reason in reasons.items():
        columns[reason].append(name)
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in columns.items())
