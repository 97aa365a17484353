"""How well the check of a scanner's lines tells right lines from wrong ones.

Graders' lines stand in for a scanner's. Each is checked as it was drawn, and with one millimetre of
it moved up or down. Usage: python benchmarks/scanner_lines.py SET...
"""

import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from hpc_retina.store.volumes import Volume, VolumeSet
from hpc_retina.tasks.oct_thickness.line_checks import check_lines

SHIFTS_UM = (25, 40, 80)
LENGTH_UM = 1000


def is_found(scan: Volume, k: int, shift_um: float, rng: np.random.Generator) -> bool:
    """Whether most of a moved stretch of boundary `k` is doubted."""
    assert scan.bscans is not None and scan.boundaries is not None
    drawn = np.flatnonzero(np.isfinite(scan.boundaries[0, k]))
    length = round(LENGTH_UM / (scan.spacing.lateral_um or 6000 / scan.shape[2]))
    columns = drawn[rng.integers(max(1, len(drawn) - length)) :][:length]
    lines = scan.boundaries.copy()
    lines[0, k, columns] += shift_um / (scan.spacing.axial_um or 3.9)
    doubtful, _ = check_lines(scan.bscans[0], replace(scan, boundaries=lines), 0)
    return bool(doubtful[columns].mean() > 0.5)


def main(paths: list[str]) -> None:
    rng = np.random.default_rng(0)
    for path in paths:
        volumes = VolumeSet(Path(path))
        flagged = []
        found = defaultdict(list)
        seconds = 0.0
        for position, count in volumes.table["scans"].items():
            for number in range(count):
                scan = volumes.scan(position, number)
                if not scan.labelled[0]:
                    continue
                start = time.process_time()
                flagged.append(bool(check_lines(scan.bscans[0], scan, 0).reason))
                seconds += time.process_time() - start
                for name in sorted({"ILM", "BM"} & set(scan.boundary_names)):
                    for shift in SHIFTS_UM:
                        k = scan.boundary_names.index(name)
                        found[name, shift].append(
                            is_found(scan, k, rng.choice([-1, 1]) * shift, rng)
                        )
        rates = ", ".join(f"{n} by {um} um {np.mean(hits):.0%}" for (n, um), hits in found.items())
        print(f"{path}: {sum(flagged)} of {len(flagged)} right B-scans flagged; found {rates}")
        print(f"  {1000 * seconds / len(flagged):.1f} ms of CPU time for a B-scan")


if __name__ == "__main__":
    main(sys.argv[1:])
