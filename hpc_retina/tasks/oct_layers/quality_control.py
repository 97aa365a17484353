"""The quality score and flag of a segmented B-scan, and the calibration of its uncertainty.

Each measure is compared with its usual value on scans that the model was trained or validated on.
The score is the largest excess in standard deviations, and a scan is flagged above `LIMIT`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from hpc_retina.tasks.oct_layers.visibility import EDGE_PX, Lines

LIMIT = 3.0
INTERVAL_SIGMAS = 1.96
"""95% of errors should be within so many times the uncertainty."""

_REASONS = {
    "data": "the image does not match the layers found",
    "stretch": "part of the scan does not match the layers found",
    "boundary": "a boundary does not match the image",
    "shape": "the layers have an unusual shape",
}
_STRETCH_SHARE = 1 / 6
_MAX_EDGE_SHARE = 0.03
_MAX_UNSEEN_SHARE = 0.3
_OFFSET = 0.25  # keeps the logarithm of a term near zero from swinging
# On the log scale. A few similar patients say little about the next one, and a fovea, which few
# B-scans of a raster cross, is a hard stretch in any eye.
_MIN_SPREAD = {"data": 0.11, "stretch": 0.18, "boundary": 0.11, "shape": 0.11}

_CENTRE_UM = 1500.0  # the central millimetre, with room for a fovea that is a little off centre
_MAX_UNSEEN_CENTRE_SHARE = 0.03
_MAX_CENTRE_SPREAD_UM = 15.0
_MAX_CENTRE_SPREAD_RATIO = 1.4
_PRIOR_PATIENTS = 2  # the weight of a model's default scale, beside that of its val patients

Usual = Mapping[str, Sequence[float]]
"""The centre and spread of each measure."""


class Evidence(NamedTuple):
    """What the quality score of one B-scan is made from."""

    measures: dict[str, float]
    """On a log scale; higher is worse."""
    faults: list[str]
    """Reasons to flag the scan that need no calibration."""
    unseen_share: float


def scan_evidence(lines: Lines, seen: np.ndarray, labelled: np.ndarray, height: int) -> Evidence:
    """Judge the (K, M) points that training covered and that are seen."""
    columns, boundaries = labelled.sum(axis=0) > 0, labelled.sum(axis=1) > 0
    unseen_share = (labelled & ~seen).sum(axis=1)[boundaries] / labelled.sum(axis=1)[boundaries]
    mostly_seen = unseen_share.max() <= _MAX_UNSEEN_SHARE
    judged = labelled & seen if mostly_seen else labelled
    data = np.where(judged, lines.data_term, 0)
    counts = judged.sum(axis=0)
    along = data.sum(axis=0)[counts > 0] / counts[counts > 0]
    stretch = max(1, round(_STRETCH_SHARE * len(along)))
    measures = {
        "data": data[judged].mean(),
        "stretch": ndimage.uniform_filter1d(along, stretch).max(),
        "boundary": (data.sum(axis=1)[boundaries] / judged.sum(axis=1)[boundaries]).max(),
        "shape": lines.shape_term[judged].mean(),
    }
    at_edge = (lines.rows[0] < EDGE_PX) | (lines.rows[-1] > height - 1 - EDGE_PX)
    faults = []
    if lines.upside_down:
        faults.append("the scan fits better upside down")
    if at_edge[columns].mean() > _MAX_EDGE_SHARE:
        faults.append("the retina leaves the image")
    if not mostly_seen:
        faults.append("a boundary is not seen in much of the scan")
    logs = {name: float(np.log(max(value, 0) + _OFFSET)) for name, value in measures.items()}
    return Evidence(logs, faults, float(unseen_share.mean()))


def centre_faults(
    spread_um: np.ndarray, seen: np.ndarray, labelled: np.ndarray, pitch_um: float
) -> list[str]:
    """Judge the middle of a scan by itself, from the (2, M) top and bottom of the retina.

    A hole is a small part of a scan's width, but it decides the thickness that papers report.
    `pitch_um` is the distance between the M columns.
    """
    count = seen.shape[1]
    distance_um = np.abs(np.arange(count) - (count - 1) / 2) * pitch_um
    centre = (distance_um <= max(_CENTRE_UM, pitch_um) / 2) & labelled.all(axis=0)
    if not centre.any():
        return []
    if 1 - seen[:, centre].all(axis=0).mean() > _MAX_UNSEEN_CENTRE_SHARE:
        return ["the retina is not seen in part of the central millimetre"]
    thickness_spread_um = np.hypot(*spread_um)
    # A model that learnt from rough labels is less sure everywhere, which is no fault of this scan.
    usual_um = np.median(thickness_spread_um[labelled.all(axis=0)])
    limit_um = max(_MAX_CENTRE_SPREAD_UM, _MAX_CENTRE_SPREAD_RATIO * usual_um)
    millimetre = max(1, round(1000 / pitch_um))
    if ndimage.uniform_filter1d(thickness_spread_um[centre], millimetre).max() > limit_um:
        return ["the thickness of the central millimetre is uncertain"]
    return []


def usual_measures(scans: Sequence[Evidence]) -> dict[str, list[float]]:
    """Each measure's centre and spread, from quantiles so that a few bad scans change neither."""
    usual = {}
    for name in _REASONS:
        centre, high = np.quantile([scan.measures[name] for scan in scans], [0.5, 0.9]).tolist()
        usual[name] = [centre, max((high - centre) / 1.28, _MIN_SPREAD[name])]
    return usual


def uncertainty_correction(scaled_errors: np.ndarray, patients: int) -> float:
    """The factor for the uncertainty that puts 95% of errors within the interval.

    `scaled_errors` are unsigned errors over their uncertainty, or NaN. From few patients the
    factor is noisy, so it is drawn towards 1.
    """
    if not np.isfinite(scaled_errors).any():
        return 1.0
    factor = float(np.nanquantile(scaled_errors, 0.95)) / INTERVAL_SIGMAS
    return float(factor ** (patients / (patients + _PRIOR_PATIENTS)))


def score_and_reason(scan: Evidence, usual: Usual) -> tuple[float, str]:
    """The quality score, and the reason if the scan is flagged. A fault scores above the limit."""
    excess = {name: (scan.measures[name] - usual[name][0]) / usual[name][1] for name in usual}
    worst = max(excess, key=lambda name: excess[name])
    score, reasons = excess[worst], list(scan.faults)
    if score > LIMIT:
        reasons.append(_REASONS[worst])
    if scan.faults:
        score = max(score, LIMIT + 1 + scan.unseen_share)
    return score, "; ".join(reasons)
