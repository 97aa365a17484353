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

from hpc_retina.nn.filters import resample, sampling_weights, shrink_field
from hpc_retina.tasks.enhancement.safeguards import Correction, has_usable_retina, safeguarded
from hpc_retina.tasks.enhancement.spots import SPOT_SIDE
from hpc_retina.tasks.source_photograph import SourcePhotograph
from hpc_retina.training.devices import to_unit

if TYPE_CHECKING:
    from hpc_retina.tasks.enhancement.networks import Enhancer

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

CHANGE_COLUMN = "enhancement_change"
NO_RETINA = "no usable retina, so left unchanged"
_STRIP_PIXELS = 2**16
"""A strip of this size stays in the processor's cache."""
_COLUMNS_AT_ONCE = 128


@dataclass(frozen=True)
class Change:
    """What enhancement did to one photograph."""

    grey_levels: float
    """The root mean square change in the field of view."""
    note: str = ""

    @property
    def columns(self) -> dict[str, float | str]:
        return {CHANGE_COLUMN: round(self.grey_levels, 2), "enhancement_note": self.note}


def apply_correction(images: Tensor, mask: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    """`gain * images + offset`, clipped to [0, 1], inside the field of view only."""
    return torch.lerp(images, torch.addcmul(offset, gain, images).clamp(0, 1), mask)


def correction_size(model: Enhancer, side: int) -> int:
    """The size at which the correction of a photograph of `side` px is found and safeguarded."""
    return max(model.working_size(side), min(side, SPOT_SIDE))


def find_correction(model: Enhancer, images: Tensor, mask: Tensor) -> Correction:
    """The safeguarded gain and offset for (N, 3, S, S) images of `correction_size`."""
    side = images.shape[-1]

    def correct(shown: Tensor) -> Correction:
        gain, offset = model.correction(*_resized(shown, mask, model.working_size(side)))
        return resample(gain, side), resample(offset, side)

    return safeguarded(correct, images, mask) if model.safeguarded else correct(images)


def enhance_batch(model: Enhancer, images: Tensor, mask: Tensor) -> Tensor:
    """(N, 3, size, size) images of the model's size, enhanced with the safeguards."""
    return apply_correction(images, mask, *find_correction(model, images, mask))


def enhance_photograph(
    model: Enhancer, image: np.ndarray, fov: np.ndarray, strength: float = 1
) -> tuple[np.ndarray, Change]:
    """A set's uint8 (S, S, 3) photograph, changed only inside its bool (S, S) field of view."""
    frame, side = Image.fromarray(image), len(image)
    change = _enhance_frame(model, frame, fov, (0, 0, side, side), (image, fov), strength)
    return np.array(frame), change


def enhance_in_place(model: Enhancer, photo: SourcePhotograph, strength: float = 1) -> Change:
    """Enhance `photo.image` on its own pixel grid, inside its field of view."""
    side = correction_size(model, round(photo.field_width))
    box = photo.square_box(side)
    return _enhance_frame(model, photo.image, photo.fov(), box, photo.crop(side), strength)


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
    images, mask = _resized(images * mask, mask, correction_size(model, len(square[0])))
    if model.safeguarded and not has_usable_retina(images, mask):
        return Change(0.0, NO_RETINA)
    gain, offset = find_correction(model, images, mask)
    return Change(_apply_in_strips(frame, fov, box, torch.cat([gain, 255 * offset]), strength))


def as_batch(
    image: np.ndarray, fov: np.ndarray, device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """One uint8 (S, S, 3) photograph as (1, 3, S, S) in [0, 1], and its (1, 1, S, S) mask."""
    images = to_unit(image.transpose(2, 0, 1)[None].copy(), device)
    return images, torch.tensor(fov).to(images)[None, None]


def _resized(images: Tensor, mask: Tensor, side: int) -> tuple[Tensor, Tensor]:
    images, mask = shrink_field(images, mask, side, resample)
    return images.clamp(0, 1), mask


def _apply_in_strips(
    frame: Image.Image, fov: np.ndarray, box: Box, maps: Tensor, strength: float
) -> float:
    """Enlarge the (2, 3, S, S) gain and offset to `box`, and apply them a few rows at a time.

    Returns the root mean square change.
    """
    left, top, right, bottom = box
    side, device = maps.shape[-1], maps.device
    across = sampling_weights(side, left, right, frame.width)
    down = sampling_weights(side, top, bottom, frame.height)
    # (2, S, 3 * width): rows that are as wide as the frame's, with interleaved colours.
    wide = maps.new_empty(2, side, frame.width, 3)
    by_column = maps.permute(3, 0, 2, 1).contiguous()
    for columns, knots in _spans(across, _COLUMNS_AT_ONCE):
        part = across[columns, knots].to(device) @ by_column[knots].flatten(1)
        wide[:, :, columns] = part.view(-1, 2, side, 3).permute(1, 2, 0, 3)

    squared_change = 0.0
    for rows, knots in _spans(down, max(1, _STRIP_PIXELS // frame.width)):
        lit_columns = np.flatnonzero(fov[rows].any(axis=0))
        if not len(lit_columns):
            continue
        start, stop = int(lit_columns[0]), int(lit_columns[-1]) + 1
        area = start, rows.start, stop, rows.stop
        strip = frame.crop(area)
        gain, offset = down[rows, knots].to(device) @ wide[:, knots, start:stop].flatten(2)
        before = torch.from_numpy(np.array(strip)).flatten(1).to(device).float()
        change = offset.addcmul_(gain, before).clamp_(0, 255).sub_(before)
        if strength != 1:
            change *= strength
        inside = np.stack([fov[rows, start:stop]] * 3, axis=2).view(np.uint8)
        change.round_().mul_(torch.from_numpy(inside).flatten(1).to(change))
        squared_change += change.flatten().dot(change.flatten()).item()
        after = before.add_(change).short().byte().cpu().numpy()  # quicker by way of int16
        frame.paste(Image.frombytes("RGB", strip.size, after), area)
    return math.sqrt(squared_change / max(1, 3 * int(np.count_nonzero(fov))))


def _spans(weights: Tensor, count: int) -> Iterator[tuple[slice, slice]]:
    """Runs of `count` rows of a banded matrix, each with the columns where it is not zero."""
    is_used = weights.numpy() != 0
    for start in range(0, len(weights), count):
        used = np.flatnonzero(is_used[start : start + count].any(axis=0))
        yield slice(start, min(start + count, len(weights))), slice(used[0], used[-1] + 1)
