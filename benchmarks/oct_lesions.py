"""Holes, detachments and shadows to paint on test scans, in shapes that training does not use.

Training paints smooth domes and upright funnels on standardised crops. These are angular, slanted
or striped, are painted on the stored pixels, and are filled with the scan's own vitreous.
Each painter takes a uint8 B-scan and Duke's (8, columns) lines, and returns the painted scan and
the true thickness of its retina in rows.
"""

import numpy as np

PROFILES = {
    "tent": lambda x: 1 - np.abs(x),
    "table": lambda x: np.minimum(4 * (1 - np.abs(x)), 1),
    "two peaks": lambda x: (1 - np.abs(x)).clip(max=0.25) * (2.6 - 1.4 * np.cos(2 * np.pi * x)),
}
HALF_WIDTHS = {
    "hourglass": lambda depth: 0.6 + 2.4 * (depth - 0.5) ** 2,
    "flask": lambda depth: 0.4 + depth,
    "slanted": lambda depth: 1 + 0 * depth,
}


def vitreous(bscan, lines):
    """A whole image of the speckle just above the retina."""
    rows = np.rint(lines[0]).astype(int) - 12 - np.arange(len(bscan))[:, None] % 16
    return np.take_along_axis(bscan, rows.clip(0), axis=0)


def hole(bscan, lines, shape, centre, rng):
    rows, columns = np.ogrid[: len(bscan), : bscan.shape[1]]
    depth = ((rows - lines[0]) / (lines[6] - lines[0])).clip(0)
    middle = centre + (rng.uniform(-20, 20) * (depth - 0.5) if shape == "slanted" else 0)
    gone = (np.abs(columns - middle) < rng.uniform(10, 35) * HALF_WIDTHS[shape](depth)) & (
        depth < 1
    )
    top = ((rows >= lines[0] - 0.5) & ~gone).argmax(axis=0)
    painted = np.where(gone & (rows > lines[0] - 8), vitreous(bscan, lines), bscan)
    return painted, lines[7] - top


def detachment(bscan, lines, shape, centre, rng, split):
    rows, columns = np.ogrid[: len(bscan), : bscan.shape[1]]
    across = ((columns[0] - centre) / rng.uniform(25, 80)).clip(-1, 1)
    rise = np.rint(rng.uniform(10, 45) * PROFILES[shape](across)).astype(int)
    lifted = np.take_along_axis(bscan, (rows + rise).clip(max=len(bscan) - 1), axis=0)
    fluid = (vitreous(bscan, lines) + rng.uniform(0, 35)).clip(0, 254).astype(np.uint8)
    painted = np.where(rows >= split, bscan, np.where(rows >= split - rise, fluid, lifted))
    return painted, lines[7] - lines[0] + rise


def shadow(bscan, lines, shape, centre, rng):
    across = (np.arange(bscan.shape[1]) - centre) / rng.uniform(15, 60)
    darkness = {
        "bell": np.exp(-(across**2)),
        "stripes": (np.abs(across) < 1.5) * (np.cos(2 * np.pi * across) > -0.3),
        "ramp": (np.abs(across) < 1) * (0.75 + across / 4),
    }[shape]
    return (bscan * (1 - rng.uniform(0.6, 1) * darkness)).astype(np.uint8), lines[7] - lines[0]


def painted_scans(bscan, lines, rng):
    """(kind, shape, B-scan, thickness) for twelve lesions near the middle of a scan."""
    columns = np.arange(bscan.shape[1])
    lines = np.array([np.interp(columns, columns[line > 0], line[line > 0]) for line in lines])

    def centre():
        return bscan.shape[1] / 2 + rng.uniform(-20, 20)

    for shape in HALF_WIDTHS:
        yield "hole", shape, *hole(bscan, lines, shape, centre(), rng)
    for shape in PROFILES:
        yield "RPE detachment", shape, *detachment(bscan, lines, shape, centre(), rng, lines[7])
        yield "subretinal fluid", shape, *detachment(bscan, lines, shape, centre(), rng, lines[6])
    for shape in ("bell", "stripes", "ramp"):
        yield "shadow", shape, *shadow(bscan, lines, shape, centre(), rng)
