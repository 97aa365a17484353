"""Enhancing a photograph of any size: the correction is enlarged, and the photograph is not."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.nn.filters import resample, sampling_weights, shrink_field
from hpc_retina.tasks.enhancement import reflections
from hpc_retina.tasks.enhancement.deconvolution import MAX_SIDE, lost_detail
from hpc_retina.tasks.enhancement.safeguards import (
    Correction,
    has_usable_retina,
    lit_share,
    safeguarded,
)
from hpc_retina.tasks.enhancement.spots import SPOT_SIDE
from hpc_retina.tasks.source_photograph import SourcePhotograph
from hpc_retina.training.devices import to_unit

if TYPE_CHECKING:
    from hpc_retina.tasks.enhancement.networks import Enhancer

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

CHANGE_COLUMN = "enhancement_change"
NO_RETINA = "no usable retina, so left unchanged"
_STRIP_PIXELS = 2**17
"""A strip of this size stays in the processor's cache."""
_COLUMNS_AT_ONCE = 64
_MEASURED_STRIPS = 32
"""The change of a large photograph is measured on about this many strips."""
_OVERSAMPLING = 1.2
_STEPS_PER_KNOT = 4
"""Rows of a large photograph share a correction, as long as this many differ for each of its."""


@dataclass(frozen=True)
class Change:
    """What enhancement did to one photograph."""

    grey_levels: float
    """The root mean square change in the field of view."""
    note: str = ""
    reflections_removed: int = 0

    @property
    def columns(self) -> dict[str, float | str]:
        return {
            CHANGE_COLUMN: round(self.grey_levels, 2),
            "enhancement_note": self.note,
            "reflections_removed": self.reflections_removed,
        }


@dataclass(frozen=True)
class FoundCorrection:
    """A gain and an offset for each pixel and colour."""

    gain: Tensor
    offset: Tensor
    reflections_removed: int = 0


def apply_correction(images: Tensor, mask: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    """`gain * images + offset`, clipped to [0, 1], inside the field of view only."""
    return torch.lerp(images, torch.addcmul(offset, gain, images).clamp(0, 1), mask)


def correction_size(model: Enhancer, side: int) -> int:
    """The size at which the correction of a photograph of `side` px is found and safeguarded."""
    return max(model.working_size(side), min(side, SPOT_SIDE))


def input_size(model: Enhancer, side: int) -> int:
    """The size at which `find_correction` takes a photograph of `side` px."""
    return max(correction_size(model, side), min(side, MAX_SIDE) if model.repairs else 0)


def find_correction(model: Enhancer, image: Tensor, mask: Tensor) -> FoundCorrection | None:
    """The correction of one (1, 3, S, S) image of `input_size`, at any size.

    None means that the safeguards found no usable retina.
    """
    side = image.shape[-1]
    if not model.safeguarded:
        return FoundCorrection(*model.correction(*_resized(image, mask, model.working_size(side))))
    size = correction_size(model, side)
    small, small_mask = _resized(image, mask, size)
    if not has_usable_retina(small, small_mask):
        return None

    def correct(shown: Tensor) -> Correction:
        gain, offset = model.correction(*_resized(shown, small_mask, model.working_size(size)))
        return resample(gain, size), resample(offset, size)

    repaired, reflection_count = image, 0
    if model.repairs and side >= reflections.MIN_SIDE:
        if found := reflections.find_reflections(*_resized(small, small_mask, reflections.SIDE)):
            repaired, reflection_count = (image - found.drawn(side) * mask).relu(), len(found)
        if (detail := lost_detail(repaired, mask)) is not None:
            repaired = repaired + detail * lit_share(repaired, mask)
    if repaired is image:
        return FoundCorrection(*safeguarded(correct, small, small_mask))
    maps = safeguarded(correct, _resized(repaired, mask, size)[0], small_mask)
    gain, offset = (resample(plane, side) for plane in maps)
    return FoundCorrection(gain, torch.addcmul(offset, gain, repaired - image), reflection_count)


def enhance_batch(model: Enhancer, images: Tensor, mask: Tensor) -> Tensor:
    """(N, 3, size, size) images of the model's size, enhanced with the safeguards."""
    enhanced = []
    for image, field in zip(images.split(1), mask.split(1), strict=True):
        if found := find_correction(model, image, field):
            maps = (resample(plane, image.shape[-1]) for plane in (found.gain, found.offset))
            image = apply_correction(image, field, *maps)
        enhanced.append(image)
    return torch.cat(enhanced)


def enhance_photograph(
    model: Enhancer, image: np.ndarray, fov: np.ndarray, strength: float = 1
) -> tuple[np.ndarray, Change]:
    """A set's uint8 (S, S, 3) photograph, changed only inside its bool (S, S) field of view."""
    frame, side = Image.fromarray(image), len(image)
    change = _enhance_frame(model, frame, fov, (0, 0, side, side), (image, fov), strength)
    return np.array(frame), change


def enhance_in_place(model: Enhancer, photo: SourcePhotograph, strength: float = 1) -> Change:
    """Enhance `photo.image` on its own pixel grid, inside its field of view."""
    side = input_size(model, round(photo.field_width))
    box, square = photo.square_box(side), photo.crop(side, _OVERSAMPLING)
    return _enhance_frame(model, photo.image, photo.fov(), box, square, strength)


@torch.no_grad()
def _enhance_frame(
    model: Enhancer,
    frame: Image.Image,
    fov: np.ndarray,
    box: Box,
    square: tuple[np.ndarray, np.ndarray],
    strength: float,
) -> Change:
    """`square` is the part `box` of the frame and of its field of view, at any size."""
    images, mask = as_batch(*square, model.device)
    images, mask = _resized(images * mask, mask, input_size(model, len(square[0])))
    if (found := find_correction(model, images, mask)) is None:
        return Change(0.0, NO_RETINA)
    maps = torch.cat([found.gain, 255 * found.offset + 0.5]).cpu()  # so that bytes are rounded
    grey_levels = _apply_in_strips(frame, fov, box, maps, strength)
    return Change(grey_levels, reflections_removed=found.reflections_removed if strength else 0)


def as_batch(
    image: np.ndarray, fov: np.ndarray, device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """One uint8 (S, S, 3) photograph as (1, 3, S, S) in [0, 1], and its (1, 1, S, S) mask."""
    images = to_unit(image.transpose(2, 0, 1)[None].copy(), device)
    return images, torch.tensor(fov).to(images)[None, None]


def _resized(images: Tensor, mask: Tensor, side: int) -> tuple[Tensor, Tensor]:
    def block_means(planes: Tensor, side: int) -> Tensor:
        return F.avg_pool2d(planes, planes.shape[-1] // side)

    if images.shape[-1] == side:
        return images, mask
    method = resample if images.shape[-1] % side else block_means  # which is quicker
    images, mask = shrink_field(images, mask, side, method)
    return images.clamp(0, 1), mask


def _apply_in_strips(
    frame: Image.Image, fov: np.ndarray, box: Box, maps: Tensor, strength: float
) -> float:
    """Enlarge the (2, 3, S, S) gain and offset to `box`, and apply them a few rows at a time.

    Returns the root mean square change.
    """
    left, top, right, bottom = box
    side = maps.shape[-1]
    shared = max(1, int((bottom - top) / (_STEPS_PER_KNOT * side)))
    down = sampling_weights(side, top / shared, bottom / shared, math.ceil(frame.height / shared))
    _, used = next(_spans(down, len(down)))
    down, across = down[:, used], sampling_weights(side, left, right, frame.width)
    wide = _widened(maps[:, :, used], across, np.asarray(fov.any(axis=0)))
    strips = list(_spans(down, max(1, _STRIP_PIXELS // (shared * frame.width))))

    squared_change, measured_values = 0.0, 0
    for number, (steps, knots) in enumerate(strips):
        first_row, end_row = shared * steps.start, shared * steps.stop
        lit_columns = np.flatnonzero(fov[first_row:end_row].any(axis=0))
        if not len(lit_columns):
            continue
        start, stop = int(lit_columns[0]), int(lit_columns[-1]) + 1
        area = start, first_row, stop, end_row  # it may end below the frame, which Pillow allows
        inside = fov[first_row:end_row, start:stop]
        gain, offset = down[steps, knots] @ wide[:, knots, start:stop].flatten(2)

        # Pillow keeps four bytes for a pixel, so this is the layout that it copies quickest.
        before = np.frombuffer(frame.crop(area).tobytes("raw", "RGBX"), np.uint8)
        values = torch.from_numpy(before.astype(np.float32)).view(len(gain), shared, -1)
        torch.addcmul(offset[:, None], gain[:, None], values, out=values).clamp_(0.5, 255.5)
        if strength != 1:
            values.lerp_(torch.from_numpy(before + np.float32(0.5)).view_as(values), 1 - strength)
        after = values.numpy().astype(np.uint8).ravel()
        new, old = (each.view(np.uint32)[: inside.size] for each in (after, before))
        np.copyto(new, old, where=~inside.ravel())
        size = stop - start, end_row - first_row
        frame.paste(Image.frombuffer("RGBA", size, after, "raw", "RGBA", 0, 1), area)

        if number % max(1, len(strips) // _MEASURED_STRIPS) == 0:
            change = np.subtract(new.view(np.uint8), old.view(np.uint8), dtype=np.float32)
            squared_change += float(change @ change)
            measured_values += 3 * int(np.count_nonzero(inside))
    return math.sqrt(squared_change / max(1, measured_values))


def _widened(maps: Tensor, across: Tensor, is_lit: np.ndarray) -> Tensor:
    """(2, rows, width, 4): the rows of `maps`, stretched over the frame's columns that are lit."""
    by_row = F.pad(maps.permute(0, 2, 3, 1), (0, 1))
    by_row[0, ..., 3], by_row[1, ..., 3] = 1, 0.5  # the fourth byte stays as it is
    wide = maps.new_empty(2 * maps.shape[-2], len(across), 4)
    for columns, knots in _spans(across, _COLUMNS_AT_ONCE):
        if not is_lit[columns].any():
            continue
        weights = torch.kron(across[columns, knots].T.contiguous(), torch.eye(4))
        known = by_row[:, :, knots].flatten(2).flatten(0, 1)
        torch.mm(known, weights, out=wide[:, columns].flatten(1))
    return wide.unflatten(0, (2, -1))


def _spans(weights: Tensor, count: int) -> Iterator[tuple[slice, slice]]:
    """Runs of `count` rows of a banded matrix, each with the columns where it is not zero."""
    is_used = weights.numpy() != 0
    first, last = is_used.argmax(1), is_used.shape[1] - is_used[:, ::-1].argmax(1)
    for start in range(0, len(weights), count):
        rows = slice(start, min(start + count, len(weights)))
        yield rows, slice(first[rows].min(), last[rows].max())
