"""Procedural OCT phantoms whose layers have a known thickness. They are not real eyes."""

import zlib
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hpc_retina.store.bscans import fingerprint
from hpc_retina.store.tables import split_of
from hpc_retina.store.volumes import Spacing, Volume

BOUNDARIES = ("ILM", "NFL/GCL", "IPL/INL", "INL/OPL", "OPL/ONL", "ISM/ISE", "OS/RPE", "BM")
FIELD_UM = 7200.0
"""The side of the square that a volume covers."""

_THICKNESS_UM = np.array([32.0, 72, 36, 30, 88, 36, 30])
_PIT = np.array([0.8, 0.85, 0.8, 0.6, -0.25, -0.15, 0])
"""The share of each layer that is missing at the fovea."""
_NASAL_GAIN = np.array([0.45, 0.08, 0.04, 0, 0, 0, 0])
_SUPERIOR_GAIN = np.array([0.1, 0.06, 0, 0, 0.03, 0, 0])
_BRIGHTNESS = np.array([0.08, 0.72, 0.45, 0.27, 0.5, 0.2, 0.6, 0.85, 0.33])
_CIRCLE_RADIUS_UM, _DISC_UM = 1730.0, 4400.0


@dataclass(frozen=True)
class Eye:
    """One eye of the imaginary patient `seed`. A patient's two eyes are mirror images."""

    seed: int
    laterality: Literal["left", "right"] = "right"
    fovea_um: tuple[float, float] = (0.0, 0.0)
    """From the middle of a volume, to the right and downwards on the fundus."""

    def thickness_um(self, nasal_um: np.ndarray, superior_um: np.ndarray) -> np.ndarray:
        """(7, ...): each layer's thickness at these distances from the fovea."""
        rng = np.random.default_rng([self.seed, 0])
        thicknesses = _THICKNESS_UM * rng.normal(1, 0.07, len(_THICKNESS_UM))
        pit = np.exp(-(nasal_um**2 + superior_um**2) / (2 * rng.uniform(380, 480) ** 2))
        nasal, superior = (np.tanh(distance / 2500) for distance in (nasal_um, superior_um))
        layers = zip(thicknesses, _PIT, _NASAL_GAIN, _SUPERIOR_GAIN, strict=True)
        return np.stack(
            [t * (1 - p * pit) * (1 + n * nasal + s * superior) for t, p, n, s in layers]
        )

    def circle_thickness_um(self, degrees: np.ndarray) -> np.ndarray:
        """(7, ...) around the disc, from temporal (0) through superior (90) and nasal (180)."""
        turn = np.radians(degrees)
        layers = self.thickness_um(
            _DISC_UM - _CIRCLE_RADIUS_UM * np.cos(turn), _CIRCLE_RADIUS_UM * np.sin(turn)
        )
        layers[0] *= 1.0 + 1.0 * np.sin(turn) ** 2 - 0.3 * np.sin(turn)  # the arcuate bundles
        return layers


def phantom(
    eye: Eye,
    pattern: Literal["line", "volume", "circle"] = "line",
    *,
    scans: int = 49,
    rows: int = 160,
    columns: int = 192,
    axial_um: float = 3.9,
) -> Volume:
    """A scan of `eye` with its true boundaries, ready for a shard. Only a volume has `scans`."""
    nasal_side = 1 if eye.laterality == "right" else -1
    along = np.linspace(-1, 1, columns)
    if pattern == "circle":
        degrees = 360 * np.arange(columns)[None] / columns
        layers = eye.circle_thickness_um(degrees)
        x = -nasal_side * _CIRCLE_RADIUS_UM * np.cos(np.radians(degrees))
        y = -_CIRCLE_RADIUS_UM * np.sin(np.radians(degrees))
        spacing = Spacing(axial_um, 2 * np.pi * _CIRCLE_RADIUS_UM / columns)
        along = np.sin(np.radians(degrees[0]))
    else:
        dense = pattern == "volume"
        # From the bottom up, as a Spectralis scans.
        heights = np.linspace(1, -1, scans) * FIELD_UM / 2 if dense else [eye.fovea_um[1]]
        x, y = np.meshgrid(along * FIELD_UM / 2, heights)
        layers = eye.thickness_um(nasal_side * (x - eye.fovea_um[0]), eye.fovea_um[1] - y)
        between = FIELD_UM / (scans - 1) if dense else None
        spacing = Spacing(axial_um, FIELD_UM / (columns - 1), between)
    name = f"phantom{eye.seed:03}_{eye.laterality}_{pattern}"
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    tilt, bowl, shift = rng.normal(0, [14, 10, 12])
    floor_um = 0.82 * rows * axial_um + shift + tilt * along + bowl * (0.5 - along**2)
    heights_um = np.concatenate([np.cumsum(layers[::-1], axis=0)[::-1], 0 * layers[:1]])
    boundaries = ((floor_um - heights_um) / axial_um).transpose(1, 0, 2).astype(np.float32)
    bscans = np.stack([_bscan(rng, lines, rows) for lines in boundaries])
    patient = f"phantom{eye.seed:03}"
    return Volume(
        id=name,
        pattern=pattern,
        bscans=bscans,
        boundaries=boundaries,
        boundary_names=BOUNDARIES,
        drawn_by="grader",
        spacing=spacing,
        positions=np.stack([x, y], axis=-1).astype(np.float32),
        laterality=eye.laterality,
        row={
            "patient": patient,
            "split": split_of(patient),
            "patient_known": True,
            "fingerprint": fingerprint(bscans),
        },
    )


def _bscan(rng: np.random.Generator, lines: np.ndarray, rows: int) -> np.ndarray:
    depth = np.arange(rows, dtype=np.float32)[:, None]
    below = (depth - lines[:, None] + 0.5).clip(0, 1)
    clean = _BRIGHTNESS[0] + np.tensordot(np.diff(_BRIGHTNESS), below, axes=1)
    clean *= 0.25 + 0.75 * np.exp(-(depth - lines[-1]).clip(0) / 25)  # the choroid fades
    speckled = clean * rng.gamma(40, 1 / 40, clean.shape) + rng.normal(0, 0.02, clean.shape)
    return np.asarray((255 * speckled).clip(0, 254).round().astype(np.uint8))
