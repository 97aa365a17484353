"""A quality score for each segmented B-scan, from the terms of the objective.

Each measure is compared with its usual value on scans that the model was fitted or selected on.
The score is the largest excess in standard deviations, and a scan is flagged above `LIMIT`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

LIMIT = 3.0

_REASONS = {
    "data": "the image does not match the layers found",
    "stretch": "part of the scan does not match the layers found",
    "boundary": "a boundary is not seen",
    "shape": "the layers have an unusual shape",
}
_STRETCH = 1 / 6
_EDGE_PX, _EDGE_SHARE = 4, 0.03
_OFFSET = 0.25  # keeps the logarithm of a term near zero from swinging
# On the log scale. A few alike patients say little about the next one, and a fovea, which few
# B-scans of a raster cross, is a hard stretch in any eye.
_MIN_SPREAD = {"data": 0.11, "stretch": 0.18, "boundary": 0.11, "shape": 0.11}

Usual = Mapping[str, Sequence[float]]
"""The centre and spread of each measure."""


class Evidence(NamedTuple):
    measures: dict[str, float]
    """On a log scale; higher is worse."""
    faults: list[str]
    """What is wrong whatever is usual."""


def weigh(
    rows: np.ndarray,
    data: np.ndarray,
    shape: np.ndarray,
    judged: np.ndarray,
    height: int,
    upside_down: bool,
) -> Evidence:
    """From (K, M) expected rows and J's data and shape terms, where `judged` is true."""
    judged = judged if judged.any() else ~judged
    columns, boundaries = judged.any(axis=0), judged.any(axis=1)
    masked = np.ma.masked_array(data, ~judged)
    along = masked.mean(axis=0)[columns].filled()
    measures = {
        "data": masked.mean(),
        "stretch": ndimage.uniform_filter1d(along, max(1, round(_STRETCH * len(along)))).max(),
        "boundary": masked.mean(axis=1)[boundaries].max(),
        "shape": shape[judged].mean(),
    }
    at_edge = ((rows[0] < _EDGE_PX) | (rows[-1] > height - 1 - _EDGE_PX))[columns]
    faults = ["the scan fits better upside down"] * upside_down
    faults += ["the retina leaves the image"] * bool(at_edge.mean() > _EDGE_SHARE)
    logs = {name: float(np.log(max(value, 0) + _OFFSET)) for name, value in measures.items()}
    return Evidence(logs, faults)


def calibrate(scans: Sequence[Evidence]) -> dict[str, list[float]]:
    """By quantiles, so that a few bad scans among them do not excuse others."""
    usual = {}
    for name in _REASONS:
        centre, high = np.quantile([scan.measures[name] for scan in scans], [0.5, 0.9]).tolist()
        usual[name] = [centre, max((high - centre) / 1.28, _MIN_SPREAD[name])]
    return usual


def judge(scan: Evidence, usual: Usual) -> tuple[float, str]:
    """The score, and the reason if the scan is flagged. A fault scores above the limit."""
    excess = {name: (scan.measures[name] - usual[name][0]) / usual[name][1] for name in usual}
    score, worst = max((value, name) for name, value in excess.items())
    reasons = scan.faults + [_REASONS[worst]] * (score > LIMIT)
    return max(score, LIMIT + 1) if scan.faults else score, "; ".join(reasons)
