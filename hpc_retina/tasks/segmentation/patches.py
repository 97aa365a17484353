"""Reading the patches that a segmenter trains on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from hpc_retina.config.masks import MaskKind
from hpc_retina.nn.filters import smooth
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.tasks.segmentation.config import SegmenterConfig
from hpc_retina.tasks.segmentation.model import local_contrast
from hpc_retina.training.method import Sampler

_CACHE_BYTES = 2**30
_PHOTOGRAPHS_AT_ONCE = 32
_PATCHES_PER_READ = 8
_MAX_CENTRES = 4096
_FOCUS_SHARE = 0.7
"""The share of patches that lie on a small mask, if their photograph has one."""
_FOCUS_JITTER = 0.35
"""How far such a patch's centre is from the mask at most, in widths of the patch."""
_GAIN_SIGMA = 0.9
"""The blur, in pixels as they are read, within which `mask_gain` widens a mask."""


@dataclass(frozen=True)
class Photograph:
    """One training photograph, ready to be cut into patches."""

    contrast: np.ndarray
    """float16 (3, S, S), from `local_contrast`."""
    masks: np.ndarray
    """uint8 (1 + K, S, S) from 0 to 255: the field of view, and then the drawn masks."""
    drawn: np.ndarray
    """bool (K,): which of the masks this photograph has."""
    field_pixels: np.ndarray
    """Flat indices of some pixels of the field."""
    focus_pixels: list[np.ndarray]
    """The same for each mask that is not empty and, unlike vessels, is rarely met by chance."""


class PatchReader:
    """Cuts square windows, large enough to hold a patch at any angle and zoom."""

    def __init__(
        self, dataset: ImageDataset, kinds: dict[str, MaskKind], config: SegmenterConfig, size: int
    ) -> None:
        self.dataset, self.kinds, self.config = dataset, kinds, config
        self.scale = dataset.size / size
        """Pixels of a window for each pixel of the model."""
        self.patch = min(config.patch_size, size)
        self.window = math.ceil(self.patch * self.scale * math.sqrt(2) / config.min_zoom) + 2
        self._group = config.batch_size * math.ceil(_PHOTOGRAPHS_AT_ONCE / config.batch_size)
        fitting = _CACHE_BYTES // ((7 + len(kinds)) * dataset.size**2)
        self._photograph = lru_cache(max(self._group, fitting))(self._read)

    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        """Windows of each field of `Photograph`: `contrast`, `masks`, and the flags `drawn`."""
        count, side = len(sampler.positions), self.window
        contrast = np.zeros((count, 3, side, side), np.float16)
        masks = np.zeros((count, 1 + len(self.kinds), side, side), np.uint8)
        drawn = np.zeros((count, len(self.kinds)), bool)
        for index, (position, rng) in enumerate(
            zip(sampler.positions, sampler.rngs(), strict=True)
        ):
            photograph = self._photograph(self._row(sampler.seed, position))
            top, left = self._centre(photograph, rng) - side // 2
            _copy_window(photograph.contrast, top, left, contrast[index])
            _copy_window(photograph.masks, top, left, masks[index])
            drawn[index] = photograph.drawn
        return {"contrast": contrast, "masks": masks, "drawn": drawn}

    def _row(self, seed: int, position: int) -> int:
        """Each group of photographs is gone through several times before the next one.

        Reading a photograph costs more than training on a patch, and a large set fits in no cache.
        """
        group = position // (self._group * _PATCHES_PER_READ)
        place = group * self._group + position % self._group
        return int(Sampler(seed, range(place, place + 1)).rows(len(self.dataset))[0])

    def _centre(self, photograph: Photograph, rng: np.random.Generator) -> np.ndarray:
        pixels, jitter = photograph.field_pixels, 0.05
        if photograph.focus_pixels and rng.random() < _FOCUS_SHARE:
            pixels = photograph.focus_pixels[rng.integers(len(photograph.focus_pixels))]
            jitter = _FOCUS_JITTER
        centre = np.array(divmod(rng.choice(pixels), self.dataset.size))
        shift = rng.uniform(-jitter, jitter, 2) * self.patch * self.scale
        return np.clip(centre + shift, 0, self.dataset.size - 1).round().astype(int)

    def _read(self, row: int) -> Photograph:
        image, (field,) = self.dataset.images([row]), self.dataset.masks([row])
        contrast = local_contrast(torch.from_numpy(image), torch.from_numpy(field)[None])
        planes, drawn = read_masks(self.dataset, list(self.kinds), row)
        kinds = zip(planes, self.kinds.values(), strict=True)
        focus = [_some_pixels(mask) for mask, kind in kinds if kind != "vessels" and mask.any()]
        masks = np.concatenate([field, planes]).astype(np.uint8) * 255
        if (gain := self.config.mask_gain) != 1:
            blurred = smooth(torch.from_numpy(masks[1:]).float(), _GAIN_SIGMA)
            masks[1:] = (gain * blurred).clamp(max=255).round().numpy()
        return Photograph(contrast[0].half().numpy(), masks, drawn, _some_pixels(field), focus)


def read_masks(
    dataset: ImageDataset, names: Sequence[str], row: int
) -> tuple[np.ndarray, np.ndarray]:
    """One image's masks as bool (K, S, S), and as bool (K,) which of them were drawn."""
    planes, drawn = zip(*(dataset.annotations(name, [row]) for name in names), strict=True)
    return np.concatenate(planes)[:, 0], np.concatenate(drawn)


def _some_pixels(mask: np.ndarray) -> np.ndarray:
    pixels = np.flatnonzero(mask)
    count = min(len(pixels), _MAX_CENTRES)
    return np.random.default_rng(0).choice(pixels, count, replace=False)


def _copy_window(planes: np.ndarray, top: int, left: int, window: np.ndarray) -> None:
    """Fill `window` from (C, S, S) `planes`, where the two overlap."""
    side = window.shape[-1]
    part = planes[:, max(top, 0) : top + side, max(left, 0) : left + side]
    down, across = max(-top, 0), max(-left, 0)
    window[:, down : down + part.shape[1], across : across + part.shape[2]] = part
