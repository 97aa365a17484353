"""How the quality flag treats held-out scans: as they are, with painted lesions, and ruined.

    python benchmarks/oct_flags.py DATA OUT rathke|cpu [SUBJECT...]

Uses the folds of oct_accuracy.py, and trains those that OUT lacks.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from oct_accuracy import DUKE_COLUMNS, duke_folds
from oct_lesions import painted_scans

from hpc_retina import load_model
from hpc_retina.store.volumes import VolumeSet

PAINTED_SCANS = [2, 5, 8]  # of each subject's 11; the sixth is through the fovea
AXIAL_UM = 3.87
CENTRAL_MILLIMETRE = np.s_[340:428]
TOLERANCE_UM = 15


def ruined_scans(bscan, lines, rng):
    height, width = bscan.shape
    top, bottom = np.nanmedian(lines[[0, -1]], axis=1)
    middle, quarter = int((top + bottom) / 2), int((3 * top + bottom) / 4)
    noise = rng.normal(np.median(bscan), 10, bscan.shape).clip(0, 254).astype(np.uint8)
    return {
        "blank": np.zeros_like(bscan),
        "noise only": noise,
        "upside down": bscan[::-1],
        "top half of the retina out of view": np.vstack([bscan[middle:], noise[:middle]]),
        "top quarter out of view": np.vstack([bscan[quarter:], noise[:quarter]]),
        "bottom half out of view": np.vstack([noise[middle:], bscan[:middle]]),
        "black below the retina's middle": np.where(np.arange(height)[:, None] < middle, bscan, 0),
        "right half black": np.where(np.arange(width) < width / 2, bscan, 0),
    }


def outcome(found, thickness):
    """Of one painted scan. Its measured columns stand for the whole central millimetre."""
    if found.flagged[0]:
        return "flagged"
    measured = (found.boundaries[0, -1] - found.boundaries[0, 0])[CENTRAL_MILLIMETRE]
    error_um = AXIAL_UM * abs(np.nanmean(measured) - thickness[CENTRAL_MILLIMETRE].mean())
    return "right" if error_um <= TOLERANCE_UM else "wrong"


def main(data, out, preset, *subjects):
    rng, clean, painted, ruined = np.random.default_rng(0), [], [], []
    for _, scans, run, _ in duke_folds(data, out, preset, *subjects):
        model = load_model(run)
        tested = VolumeSet(scans, {"split": ["test"]})
        volume = tested.volume(tested.table.index[0])
        found = model.segment(volume)
        errors = np.abs(found.boundaries - volume.boundaries)[..., DUKE_COLUMNS]
        clean += zip(np.nanmean(errors, (1, 2)), found.quality_score, found.flagged, strict=True)
        for index in PAINTED_SCANS:
            lesions = painted_scans(volume.bscans[index], volume.boundaries[index], rng)
            for kind, _, bscan, thickness in lesions:
                painted.append((kind, outcome(model.segment(bscan), thickness)))
        for kind, bscan in ruined_scans(volume.bscans[2], volume.boundaries[2], rng).items():
            ruined.append((kind, model.segment(bscan).flagged[0]))
    clean = pd.DataFrame(clean, columns=["error_px", "score", "flagged"])
    print(f"As they are: {clean['flagged'].sum()} of {len(clean)} flagged")
    print("Errors of those:", np.sort(clean["error_px"][clean["flagged"]]).round(1))
    print(f"Worst error among the others: {clean['error_px'][~clean['flagged']].max():.1f} px")
    print(f"Rank correlation of score and error: {clean.corr('spearman').iloc[0, 1]:.2f}")
    painted = pd.DataFrame(painted, columns=["lesion", "outcome"])
    print(pd.crosstab(painted["lesion"], painted["outcome"], margins=True))
    ruined = pd.DataFrame(ruined, columns=["kind", "flagged"])
    print(ruined.groupby("kind", sort=False)["flagged"].agg(["sum", "size"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), *sys.argv[3:])
