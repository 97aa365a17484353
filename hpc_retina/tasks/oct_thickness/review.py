"""Which lines of a volume are measured, after the checks, the user's edits and their decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hpc_retina.store.volumes import Volume
from hpc_retina.tasks.oct_thickness.edits import apply_edits
from hpc_retina.tasks.oct_thickness.line_checks import check_lines
from hpc_retina.tasks.oct_thickness.user_tables import ACCEPT, REJECT

MAX_DOUBTFUL_SHARE = 0.5
"""If more of a scanner's line than this is doubtful, none of its B-scan is measured."""


@dataclass(frozen=True)
class ReviewedVolume:
    """A volume as the tables describe it, and as it is measured."""

    shown: Volume
    """With the edits. `flagged` marks each B-scan that is rejected, or is doubted and has been
    neither edited nor accepted."""
    measured: Volume
    """Without the doubtful columns. `flagged` marks the B-scans that are left out whole."""
    edited: np.ndarray
    """bool (scans,)."""


def review_volume(
    volume: Volume,
    edited_files: Sequence[Path] = (),
    decisions: Mapping[int, str] | None = None,
    keep_flagged: bool = False,
) -> ReviewedVolume:
    """A scanner's lines are checked here, so such a volume must come with its B-scans."""
    scans, _, columns = volume.shape
    edited = np.zeros(scans, bool)
    if edited_files:
        boundaries, edited = apply_edits(volume, edited_files)
        volume = replace(volume, boundaries=boundaries)
    reasons = list(volume.flag_reasons or [""] * scans)
    doubtful = np.zeros((scans, columns), bool)
    left_out = np.array([bool(reason) for reason in reasons])
    if volume.drawn_by == "scanner":
        assert volume.bscans is not None and volume.boundaries is not None
        for scan in np.flatnonzero(volume.labelled).tolist():
            doubtful[scan], reasons[scan] = check_lines(volume.bscans[scan], volume, scan)
        drawn = np.isfinite(volume.boundaries).any(axis=1)
        left_out = (doubtful & drawn).sum(axis=1) > MAX_DOUBTFUL_SHARE * drawn.sum(axis=1)

    decided = np.array([(decisions or {}).get(scan, "") for scan in range(scans)])
    approved = edited | (decided == ACCEPT)
    for scan in range(scans):
        if decided[scan] == REJECT:
            reasons[scan] = "rejected in review"
        elif approved[scan]:
            reasons[scan] = ""
    flagged = np.array([bool(reason) for reason in reasons])
    shown = replace(volume, flagged=flagged, flag_reasons=tuple(reasons))

    left_out = left_out & ~approved & (not keep_flagged) | (decided == REJECT)
    doubtful[approved | left_out | keep_flagged] = False
    lines = volume.boundaries
    if lines is not None:
        lines = np.where(doubtful[:, None], np.nan, lines)
    return ReviewedVolume(shown, replace(shown, boundaries=lines, flagged=left_out), edited)
