"""Limits on an enhancer's correction that hold whatever its weights are.

- No place becomes a red spot: it stands out in red by little more than it did before.
- A monochrome photograph keeps its one hue, so grey stays grey.
- Black stays black.
- A frame without a usable retina is not changed.

Images are (N, 3, S, S) in [0, 1] with (N, 1, S, S) masks. A correction is a gain and an offset.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hpc_retina.nn.filters import field_smooth, shrink_field
from hpc_retina.tasks.enhancement.degradation import field_mean
from hpc_retina.tasks.enhancement.spots import BLACK_LEVEL, redness

Correction = tuple[Tensor, Tensor]

MAX_ADDED_REDNESS = 0.04
"""About half of a typical haemorrhage's redness."""
_MARGIN = 0.01
"""Each round aims this far below the limit, so that a few rounds reach it."""
_MAX_ROUNDS = 30
_OVERSHOOT = 1.4
"""`redness` blurs what a round takes away, so each round takes more than the excess."""
_BLACK, _LIT = 4 / 255, 14 / 255
"""The correction fades in between these levels of the brightest channel."""
_DARK = 52 / 255
"""A frame below this level, and not red, shows only the camera's stray light and dust."""
_MIN_RED_OVER_GREEN = 3 / 255
_MIN_LIT_SHARE = 0.02
_MIN_DETAIL = 0.1 / 255
_MONOCHROME_TOLERANCE = 0.75 / 255
_RETINA_TINT = (1.6, 1.0, 0.6)
_COARSE_SIDE = 64


def safeguarded(
    correct: Callable[[Tensor], Correction], images: Tensor, mask: Tensor
) -> Correction:
    """The correction that `correct` finds for `images`, within the limits of this module."""
    hue, grey, is_monochrome = _fit_one_hue(images, mask)
    # A model knows only colour photographs. It is shown a monochrome one as the green of a retina.
    tinted = (grey * grey.new_tensor(_RETINA_TINT)[:, None, None]).clamp(0, 1)
    gain, offset = correct(torch.where(is_monochrome, tinted, images))
    gain = torch.where(is_monochrome, gain[:, 1:2], gain)
    offset = torch.where(is_monochrome, offset[:, 1:2] * hue, offset)

    level = field_smooth(images.amax(1, keepdim=True), mask, images.shape[-1] / 128)
    lit = ((level - _BLACK) / (_LIT - _BLACK)).clamp(0, 1)
    weight = lit * has_usable_retina(images, mask)[:, None, None, None]
    gain, offset = 1 + weight * (gain - 1), weight * offset

    limited_gain, limited_offset = _limit_redness(images, mask, gain, offset)
    return gain.where(is_monochrome, limited_gain), offset.where(is_monochrome, limited_offset)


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


def _limit_redness(images: Tensor, mask: Tensor, gain: Tensor, offset: Tensor) -> Correction:
    """Take red out of any place that has gained too much, and give it green and blue instead."""
    aim = (redness(images, mask) + MAX_ADDED_REDNESS - _MARGIN).relu()
    towards_grey = images.new_tensor([-0.5, 0.5, 0.5])[:, None, None]
    for _ in range(_MAX_ROUNDS):
        unclipped = torch.addcmul(offset, gain, images)
        enhanced = unclipped.clamp(0, 1)
        excess = (redness(enhanced, mask) - aim).relu()
        too_red = (excess * mask).amax((2, 3), keepdim=True) > _MARGIN
        if not too_red.any():
            break
        excess = excess * too_red
        factor = torch.exp(_OVERSHOOT * excess * towards_grey)
        # Scaling a value that is clipped anyway would change nothing, so it is brought in first.
        offset = offset + (enhanced - unclipped) * (excess / MAX_ADDED_REDNESS).clamp_max(1)
        gain, offset = gain * factor, offset * factor + BLACK_LEVEL * (factor - 1)
    return gain, offset
