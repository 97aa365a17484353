"""Limits on an enhancer's correction that hold whatever its weights are.

- No place becomes a red or a bright spot (see `spot_limits`).
- A monochrome photograph keeps its one hue, so grey stays grey.
- Black stays black.
- A frame without a usable retina, by `has_usable_retina`, is not changed.

Images are (N, 3, S, S) in [0, 1] with (N, 1, S, S) masks. A correction is a gain and an offset.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.nn.filters import field_smooth, shrink, shrink_field, spline
from hpc_retina.tasks.enhancement.degradation import field_mean
from hpc_retina.tasks.enhancement.spot_limits import limit_spots

Correction = tuple[Tensor, Tensor]

_BLACK, _LIT = 4 / 255, 14 / 255
"""The correction fades in between these levels of the brightest channel."""
_MAX_RISE = 5.0
"""A place may change by this many times its level above black, so no shadow is painted in."""
_DARK = 52 / 255
"""A frame below this level, and not red, shows only the camera's stray light and dust."""
_MIN_RED_OVER_GREEN = 3 / 255
_MIN_LIT_SHARE = 0.02
_MIN_DETAIL = 0.1 / 255
_MONOCHROME_TOLERANCE = 0.75 / 255
_RETINA_TINT = (1.6, 1.0, 0.6)
_COARSE_SIDE = 64
_SHADOW_GRID = 32


def safeguarded(correct: Callable[[Tensor], Correction], image: Tensor, mask: Tensor) -> Correction:
    """The correction that `correct` finds for one `image`, within the limits of this module."""
    hue, grey, is_monochrome = _fit_one_hue(image, mask)
    if is_monochrome:
        # A model knows only colour photographs, so it is shown this as the green of a retina.
        gain, offset = correct((grey * grey.new_tensor(_RETINA_TINT)[:, None, None]).clamp(0, 1))
        gain, offset = gain[:, 1:2].expand_as(image), offset[:, 1:2] * hue
    else:
        gain, offset = correct(image)
    share = _share_to_apply(image, mask, torch.addcmul(offset, gain, image))
    gain, offset = 1 + share * (gain - 1), share * offset
    if is_monochrome:
        return gain, offset
    return limit_spots(image, mask, gain, offset, lit_share(image, mask))


def lit_share(images: Tensor, mask: Tensor) -> Tensor:
    """(N, 1, S, S): 0 where an image is black, rising to 1 where it is lit."""
    return ((_level(images, mask) - _BLACK) / (_LIT - _BLACK)).clamp(0, 1)


def _share_to_apply(images: Tensor, mask: Tensor, corrected: Tensor) -> Tensor:
    """(N, 1, S, S): how much of the correction is applied, which is none where it is black."""
    level = _level(images, mask)
    rise = (_level(corrected, mask) - level).abs().clamp_min((_LIT - _BLACK) * _MAX_RISE)
    share = (_MAX_RISE * (level - _BLACK) / rise).clamp(0, 1)
    # A black core in a shadow that has been lifted would look like a pigmented lesion. So the
    # shadow around it is kept too.
    grid = min(_SHADOW_GRID, images.shape[-1])
    shadow = F.max_pool2d(shrink((1 - share) * mask, grid), 7, stride=1, padding=3)
    return share.minimum(1 - spline(field_smooth(shadow, shrink(mask, grid), 2.0), mask.shape[-1]))


def _level(images: Tensor, mask: Tensor) -> Tensor:
    """The brightest channel, without its noise."""
    return field_smooth(images.amax(1, keepdim=True), mask, images.shape[-1] / 128)


def has_usable_retina(images: Tensor, mask: Tensor) -> Tensor:
    """(N,) bool. False for a frame that is black, blank, or dark without a retina's red."""
    images, mask = shrink_field(images, mask, min(_COARSE_SIDE, images.shape[-1]))

    def reaches(level: float) -> Tensor:
        return field_mean((images.amax(1, keepdim=True) > level).float(), mask) > _MIN_LIT_SHARE

    is_red = field_mean(images[:, :1] - images[:, 1:2], mask) > _MIN_RED_OVER_GREEN
    detail = field_mean((images - field_smooth(images, mask, 2.0)).abs(), mask).amax(1, True)
    return (reaches(_LIT) & (reaches(_DARK) | is_red) & (detail > _MIN_DETAIL)).flatten()


def _fit_one_hue(images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `hue` and `grey` whose product is nearest to each image, and whether it is that image."""
    colour = field_mean(images, mask) + 1e-6
    hue = colour / colour.amax(1, keepdim=True)
    grey = (images * hue).sum(1, keepdim=True) / hue.square().sum(1, keepdim=True)
    error = field_mean((images - hue * grey).square().sum(1, keepdim=True), mask).sqrt()
    return hue, grey, error < _MONOCHROME_TOLERANCE
