"""The safeguard against false lesions: how far a place may come to stand out in red or in light.

Images are (N, 3, S, S) in [0, 1] with (N, 1, S, S) masks. `spots` defines redness and brightness.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hpc_retina.nn.filters import field_smooth, shrink, smooth, stretch
from hpc_retina.tasks.enhancement.degradation import field_mean
from hpc_retina.tasks.enhancement.spots import (
    BLACK_LEVEL,
    MIN_SPOT_AREA,
    against_surroundings,
    green_level,
    new_spots,
    red_ratio,
    spot_area,
)

MAX_ADDED_REDNESS = 0.04
"""A typical haemorrhage has a redness of 0.075."""
MAX_ADDED_BRIGHTNESS = 0.12
_REDNESS_MARGIN = 0.02
"""How much redder a place may be than it is thought to be under good light."""
_MAX_PALING = 0.12
_MAX_EXPOSURE = 4.0
_CLIPPED = 0.5 / 255
_SIDE = 128
"""Both measures are so smooth that they can be limited at this size."""
_TOWARDS_GREY = (-0.75, 0.25, 0.25)
"""Mostly by less red, since more green would fade vessels and make bright spots."""
_STRENGTHS = (1, 0.7, 0.5, 0.3, 0.15)
_MAX_AREA = MIN_SPOT_AREA / 4
_TOLERANCE = 0.008
_SOFT_ROUNDS, _MAX_ROUNDS = 8, 30
_SOFT_OVERSHOOT, _OVERSHOOT = 1.9, 1.4
"""The measures blur what a round takes away, so each round takes more than the excess."""


def limit_spots(
    images: Tensor, mask: Tensor, gain: Tensor, offset: Tensor, lit: Tensor
) -> tuple[Tensor, Tensor]:
    """The gain and offset, changed as little as it takes for one image to gain no spot.

    If cutting the red and the light of single places is not enough, all of it is weakened. Nothing
    is cut where `lit` is 0.
    """
    for strength in _STRENGTHS:
        weakened = 1 + strength * (gain - 1), strength * offset
        cut_gain, cut_offset = _cut_spots(images, mask, *weakened, lit)
        enhanced = torch.addcmul(cut_offset, cut_gain, images).clamp(0, 1)
        spots = new_spots(enhanced, [images], mask).values()
        if all(spot_area(spot).max() <= _MAX_AREA for spot in spots):
            return cut_gain, cut_offset
    return torch.ones_like(gain), torch.zeros_like(offset)


def _cut_spots(
    images: Tensor, mask: Tensor, gain: Tensor, offset: Tensor, lit: Tensor
) -> tuple[Tensor, Tensor]:
    """The gain and offset, less the red and the light of any place that gains too much of them."""
    unclipped = torch.addcmul(offset, gain, images)
    enhanced = unclipped.clamp(0, 1)
    side = min(_SIDE, images.shape[-1])
    field = shrink(mask, side)
    stands_out = against_surroundings(field)

    def reduced(plane: Tensor) -> Tensor:
        return shrink(plane * mask, side) / field.clamp_min(1e-3)

    before, after, unveiled = (
        reduced(red_ratio(each))
        for each in (images, enhanced, _exposed_like(enhanced, images, mask))
    )
    redness = stands_out(before)
    loose = redness.relu() + MAX_ADDED_REDNESS
    # Dim light and a veil fade all differences of colour. So a pale place, such as the optic disc,
    # must grow paler as they are removed, or it would end up redder than it really is.
    strict = stands_out(unveiled) + _REDNESS_MARGIN
    strict = strict.clamp(redness - _MAX_PALING, redness + MAX_ADDED_REDNESS)
    # But it must not turn green.
    room = smooth(after - before.clamp_max(0), side / _SIDE).relu()
    strict = strict.clamp(stands_out(after) - room, loose)
    # Near a channel that is cut off at black, colours are exaggerated, so pale places may fade.
    clipped = field_smooth(reduced((images.amin(1, True) < _CLIPPED).float()), field, side / 10)
    aim = strict.lerp(loose, (10 * clipped - 0.5).clamp(0, 1))
    limit = torch.minimum(aim + _REDNESS_MARGIN, loose)
    red_cut = _excess(after, aim, limit, stands_out, field)

    limit = stands_out(reduced(green_level(images))).relu() + MAX_ADDED_BRIGHTNESS
    green = reduced(green_level(enhanced)) + _TOWARDS_GREY[1] * red_cut
    light_cut = _excess(green, limit, limit, stands_out, field)

    red_cut, light_cut = (lit * stretch(cut, images.shape[-1]) for cut in (red_cut, light_cut))
    factor = torch.exp(red_cut * images.new_tensor(_TOWARDS_GREY)[:, None, None] - light_cut)
    # Scaling a value that is clipped anyway would change nothing, so it is brought in first.
    is_cut = (torch.maximum(red_cut, light_cut) / _REDNESS_MARGIN).clamp(0, 1)
    offset = offset + (enhanced - unclipped) * is_cut
    return gain * factor, offset * factor + BLACK_LEVEL * (factor - 1)


def _excess(
    plane: Tensor, aim: Tensor, limit: Tensor, stands_out: Callable[[Tensor], Tensor], field: Tensor
) -> Tensor:
    """What to take from `plane`, so that no place stands out by more than `limit`.

    A cut without sharp edges comes first, and goes on to the lower `aim` as far as it can.
    """
    side = plane.shape[-1]

    def softly(excess: Tensor) -> Tensor:
        return _SOFT_OVERSHOOT * smooth(excess, side / _SIDE)

    def deepened(
        cut: Tensor, most: Tensor, step: Callable[[Tensor], Tensor], rounds: int
    ) -> Tensor:
        for _ in range(rounds):
            excess = (stands_out(plane - cut) - most).relu() * (field > 0)
            is_over = excess.amax((2, 3), keepdim=True) > _TOLERANCE
            if not is_over.any():
                break
            cut = cut + step(excess * is_over)
        return cut

    cut = deepened(torch.zeros_like(plane), aim, softly, _SOFT_ROUNDS)
    if not cut.any():
        return cut
    # Its smooth part hardly changes a spot, and would only tint or dim the whole photograph.
    cut = deepened(cut - field_smooth(cut, field, side / 6), aim, softly, _SOFT_ROUNDS)
    return deepened(cut, limit, lambda excess: _OVERSHOOT * excess, _MAX_ROUNDS)


def _exposed_like(enhanced: Tensor, images: Tensor, mask: Tensor) -> Tensor:
    """`images` under the one gain and grey offset that bring their mean colour near `enhanced`."""
    before, after = field_mean(images, mask), field_mean(enhanced, mask)
    tint, wanted_tint = (colour - colour.mean(1, True) for colour in (before, after))
    gain = (tint * wanted_tint).sum(1, True) / (tint.square().sum(1, True) + 1e-6)
    gain = gain.clamp(1, _MAX_EXPOSURE)
    darkest = images.amin(1, True).masked_fill(mask == 0, torch.nan)[..., ::4, ::4].flatten(1)
    most = darkest.nanquantile(0.05, dim=1).nan_to_num().view(-1, 1, 1, 1)
    veil = (before - after / gain).mean(1, True).relu().minimum(most)
    return (gain * (images - veil)).clamp_min(0)
