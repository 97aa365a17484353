"""Peak memory against a set's size, and what a dry run reads. Tiny images leave what grows."""

import io
import zipfile
from pathlib import Path

import numpy as np
from inputs import Inputs
from PIL import Image
from timing import measured

COUNTS, VAL_COUNT = (20_000, 200_000), 64
COMMANDS = {
    "ingest": "--stand-ins ingest photographs.zip --labels labels.csv --size 16 --out set",
    "train --dry-run": "train gan --data set --preset smoke --out run --dry-run",
    "train": "train gan --data set --preset smoke --out run",
    "generate": "generate run --count 16 --out drawn",
}


def memory(inputs: Inputs) -> list[str]:
    counts = [count // 100 for count in COUNTS] if inputs.brief else COUNTS
    costs = []
    for count in counts:
        (folder := inputs.empty("memory")).mkdir()
        write_tiny_photographs(folder, count)
        costs.append({name: measured(line.split(), folder) for name, line in COMMANDS.items()})
    lines = [f"At {counts[0]:,} and {counts[1]:,} images of 16 px:"]
    for name in COMMANDS:
        small, large = (cost[name] for cost in costs)
        if "dry-run" in name:
            lines.append(f"    {name} reads {small['read_mb']:.0f} and {large['read_mb']:.0f} MB.")
            continue
        slope = (large["peak_mb"] - small["peak_mb"]) / (counts[1] - counts[0])
        million = large["peak_mb"] + slope * (10**6 - counts[1])
        lines.append(
            f"    {name}: {small['peak_mb']:.0f} and {large['peak_mb']:.0f} MB, so {million:.0f} "
            f"for a million; {small['work_s']:.0f} and {large['work_s']:.0f} s."
        )
    return lines


def write_tiny_photographs(folder: Path, count: int) -> None:
    """One orange disc under `count` names, two to a patient, and a label for each.

    Nearly all are in the train split, which is the worst case for the near-copy screen.
    """
    rng, (y, x) = np.random.default_rng(0), np.ogrid[-32:32, -32:32]
    disc = (np.hypot(y, x) < 30)[..., None] * np.array([200, 110, 50])
    pixels = disc * rng.uniform(0.7, 1, (16, 16, 1)).repeat(4, 0).repeat(4, 1)
    Image.fromarray(pixels.astype(np.uint8)).save(jpeg := io.BytesIO(), "JPEG")
    rows = ["image,dr_grade"]
    with zipfile.ZipFile(folder / "photographs.zip", "w") as archive:
        for number in range(count):
            split = "val" if number < VAL_COUNT else "train"
            name = f"{number // 2}_{('left', 'right')[number % 2]}"
            archive.writestr(f"{split}/{name}.jpg", jpeg.getvalue())
            rows.append(f"{name},{number % 5}")
    (folder / "labels.csv").write_text("\n".join(rows))
