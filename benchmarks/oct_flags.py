"""How the quality flag treats held-out Duke scans, as they are and spoilt.

    python benchmarks/oct_flags.py DATA OUT rathke|cpu

Uses the folds of oct_accuracy.py, and trains those that OUT lacks.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from oct_accuracy import DUKE_COLUMNS, duke_folds, trained

from hpc_retina import load_model
from hpc_retina.store.volumes import VolumeSet
from hpc_retina.tasks.oct_layers.segment import segmented

SPOILT_SCANS = [0, 5, 8]  # of each subject's 11; the sixth is through the fovea


def spoilt(bscan, lines, rng):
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
        "right third black": np.where(np.arange(width) < width * 2 / 3, bscan, 0),
    }


def main(data, out, preset):
    rng, good, bad = np.random.default_rng(0), [], []
    for name, scans in duke_folds(data, out):
        model = load_model(trained(scans, preset, out / f"{name}-{preset}")[0])
        tested = VolumeSet(scans, {"split": ["test"]})
        (position,) = tested.table.index
        volume = tested.volume(position)
        found = segmented(model, volume)
        errors = np.abs(found.boundaries - volume.boundaries)[..., DUKE_COLUMNS]
        good += zip(np.nanmean(errors, (1, 2)), found.quality_score, found.flagged, strict=True)
        for scan in (tested.scan(position, index) for index in SPOILT_SCANS):
            for kind, pixels in spoilt(scan.bscans[0], scan.boundaries[0], rng).items():
                found = segmented(model, replace(scan, bscans=pixels[None]))
                bad.append((kind, found.quality_score[0], found.flagged[0]))
    good = pd.DataFrame(good, columns=["error_px", "score", "flagged"])
    print(f"As they are: {good['flagged'].sum()} of {len(good)} flagged")
    print("Errors of those:", np.sort(good["error_px"][good["flagged"]]).round(1))
    print(f"Worst error among the others: {good['error_px'][~good['flagged']].max():.1f} px")
    print(f"Rank correlation of score and error: {good.corr('spearman').iloc[0, 1]:.2f}")
    print("Error by quarter of the score:", end=" ")
    print(good.groupby(pd.qcut(good["score"], 4, labels=False))["error_px"].mean().round(2).values)
    bad = pd.DataFrame(bad, columns=["kind", "score", "flagged"]).groupby("kind", sort=False)
    print(bad.agg(flagged=("flagged", "sum"), of=("flagged", "size"), lowest=("score", "min")))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), sys.argv[3])
