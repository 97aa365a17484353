"""Turning what a Python caller has, an item of `open_set` or a plain array, into a volume."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from hpc_retina.errors import UserError
from hpc_retina.store.volumes import Pattern, Spacing, Volume

Scans = Volume | Mapping[str, Any] | np.ndarray | Tensor


def as_volume(scans: Scans, pattern: Pattern, spacing: Spacing) -> Volume:
    """`pattern` and `spacing` describe a plain array. Anything else carries its own."""
    if isinstance(scans, np.ndarray | Tensor):
        if not all(um is None or 0 < um < math.inf or math.isnan(um) for um in spacing):
            raise UserError(f"A spacing must be a positive number of micrometres, not {spacing}.")
        return Volume("array", pattern, _stored_pixels(scans), spacing=_known(spacing))
    if any(um is not None for um in spacing):
        raise UserError("A volume of a set has its own spacing. Give one only with a plain array.")
    if isinstance(scans, Volume) and scans.bscans is not None:
        return scans
    if not isinstance(scans, Mapping) or "bscans" not in scans:
        raise UserError(
            "There are no B-scans to segment. Give an array, or an item of a set that `ingest` "
            "made from OCT scans."
        )
    return Volume(
        id=scans["id"],
        pattern=scans["pattern"],
        bscans=_stored_pixels(scans["bscans"]),
        spacing=_known(Spacing(*(scans[name] for name in Spacing._fields))),
        order=scans["order"],
        laterality=scans["laterality"],
    )


def _known(spacing: Spacing) -> Spacing:
    """A set's table writes an unknown spacing as NaN."""
    return Spacing(*(None if um is None or math.isnan(um) else um for um in spacing))


def _stored_pixels(bscans: np.ndarray | Tensor) -> np.ndarray:
    """(scans, rows, columns) of uint8 or uint16, as a set stores them."""
    pixels = bscans.numpy(force=True) if isinstance(bscans, Tensor) else bscans
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise UserError(
            f"B-scans must be (rows, columns) or (scans, rows, columns), not {pixels.shape}."
        )
    pixels = pixels.reshape(-1, *pixels.shape[-2:])
    if pixels.dtype in (np.uint8, np.uint16):
        return pixels
    if pixels.dtype.kind != "f" or not 0 <= pixels.min() <= pixels.max() <= 1:
        raise UserError(
            f"B-scans must be uint8, uint16, or floats from 0 to 1. These are {pixels.dtype} from "
            f"{pixels.min()} to {pixels.max()}."
        )
    return np.rint(pixels.astype(np.float32) * np.iinfo(np.uint16).max).astype(np.uint16)
