"""Generators that can only change the light and amplify the detail that a photograph has.

A photograph is split into a smooth background and three bands of detail. A network looks at a
reduced view and returns smooth maps: a gain and an offset for each colour of the background, and a
gain of at least one for each band. The maps are too coarse to draw a vessel or to cover a small
lesion, and an untrained network changes nothing.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from hpc_retina.nn.filters import field_smooth, shrink, shrink_field, smooth, spline, stretch
from hpc_retina.tasks.enhancement.degradation import field_mean
from hpc_retina.tasks.enhancement.inference import apply_correction
from hpc_retina.tasks.enhancement.light_network import LightNetwork
from hpc_retina.tasks.enhancement.networks import Enhancer, UNet, soft_clamp

MAX_NOISE_GAIN = 3.0
"""The highest gain for the finest detail, which is mostly noise where a photograph is dark."""
_NOISE_SIGMA = 1 / 400
"""What counts as the finest detail, as a share of the side."""
_BANDS = 3


class RestoringEnhancer(Enhancer):
    """The default generator: it relights a photograph, once its blur and reflections are gone."""

    architecture = "restoring-enhancer"
    repairs = True
    max_gain = 5.0
    """For detail. With more, vessels turn black and noise looks like mottling."""

    def __init__(self, size: int, widths: Sequence[int], depth: int, view: int, knots: int) -> None:
        super().__init__(size, widths=widths, depth=depth, view=view, knots=knots)
        self.view = min(view, size)
        self.knots = min(knots, self.view // 2)
        self.light_size = min(2 * self.view, size)
        """The size at which the light is corrected. Its maps are then enlarged."""
        levels = widths[: self.view.bit_length() - 1]
        self.network = LightNetwork(13 + _BANDS, 7 + _BANDS, levels, depth)

    def working_size(self, side: int) -> int:
        return max(self.light_size, min(side, self.size))

    def correction(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        side = images.shape[-1]
        maps = self._light_correction(*shrink_field(images, mask, self.light_size))
        gain, offset = (stretch(plane, side) for plane in maps)
        noise_gain = gain.clamp_max(MAX_NOISE_GAIN)
        denoised = field_smooth(images, mask, _NOISE_SIGMA * side)
        return noise_gain, offset + (gain - noise_gain) * denoised

    def relight(self, images: Tensor, mask: Tensor) -> Tensor:
        """Images of `light_size`, enhanced without the limit on noise. Training uses this."""
        return apply_correction(images, mask, *self._light_correction(images, mask))

    def _light_correction(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        levels = _smoothed_levels(images, mask)
        dark_detail = (levels[-1] - levels[0])[:, 1:2].relu()
        white_detail = (levels[0] - levels[-1]).amin(1, keepdim=True).relu()
        red_detail = (images - levels[1])[:, :1].abs()
        more_detail = [dark_detail, white_detail, red_detail]
        raw = self.network(_reduced_view(images, mask, levels, self.view, more_detail))
        maps = spline(shrink(raw, self.knots), self.view)
        log_exposure, log_tint, shift, log_boosts = maps.split([1, 3, 3, _BANDS], dim=1)
        gain, offset, _ = _band_correction(
            levels, log_exposure + log_tint / 2, shift, log_boosts, self.max_gain
        )
        return gain, offset


class RelightingEnhancer(Enhancer):
    """Relights with OTE-GAN's network and deepens dark detail, but does not sharpen."""

    architecture = "relighting-enhancer"
    max_gain = 8.0

    def __init__(
        self, size: int, widths: Sequence[int], depth: int, attention: bool, view: int, knots: int
    ) -> None:
        super().__init__(
            size, widths=widths, depth=depth, attention=attention, view=view, knots=knots
        )
        self.view = min(view, size)
        self.knots = min(knots, self.view)
        self.network = UNet(10 + _BANDS, 8 + _BANDS, widths, depth, attention)
        nn.init.zeros_(self.network.head.weight)

    def correction(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        levels = _smoothed_levels(images, mask)
        view = _reduced_view(images, mask, levels, self.view)
        raw = self.network(view)
        strength = 2 * field_mean(raw[:, :1], view[:, :1]).sigmoid()
        maps = spline(shrink(raw[:, 1:] * strength, self.knots), self.view)
        log_gain, shift, deepening, log_boosts = maps.split([3, 3, 1, _BANDS], dim=1)
        gain, offset, coarse_gain = _band_correction(
            levels, log_gain, shift, log_boosts, self.max_gain
        )
        # Vessels and red lesions are darker than their background; dust and glare are brighter.
        depth = spline(soft_clamp(deepening, 0, 1) * coarse_gain, self.size)
        return gain, torch.addcmul(offset, depth, -(levels[-1] - images).relu() * mask)


def _smoothed_levels(images: Tensor, mask: Tensor) -> list[Tensor]:
    """Ever smoother copies, averaged within the field so that its rim leaves no halo."""
    planes = torch.cat([images * mask, mask], dim=1)
    levels = []
    for band in range(_BANDS):
        planes = smooth(planes, 2**band * max(images.shape[-1] / 128, 0.7))
        levels.append(planes[:, :3] / planes[:, 3:].clamp_min(1e-4))
    return levels


def _reduced_view(
    images: Tensor,
    mask: Tensor,
    levels: list[Tensor],
    side: int,
    more_detail: Sequence[Tensor] = (),
) -> Tensor:
    """What the network sees: the field, its colours, and how much detail each band holds."""
    greens = [level[:, 1:2] for level in (images, *levels)]
    detail = [*((finer - coarser).abs() for finer, coarser in pairwise(greens)), *more_detail]
    planes = shrink(torch.cat([mask, torch.cat([images, *detail], dim=1) * mask], dim=1), side)
    field = planes[:, :1]
    colour, energy = (planes[:, 1:] / field.clamp_min(1e-4)).split([3, len(detail)], dim=1)
    features = [  # each is scaled to a spread of about one
        4 * (colour - 0.35),
        6 * (colour - field_mean(colour, field)),
        (colour + 0.02).log() + 1,
        1.5 * ((energy + 0.001).log() + 5),
    ]
    return torch.cat([field, torch.cat(features, dim=1) * field], dim=1)


def _band_correction(
    levels: list[Tensor], log_gain: Tensor, shift: Tensor, log_boosts: Tensor, max_gain: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gain and offset at the size of `levels`, and the coarsest band's gain at the maps'."""
    background_gain = soft_clamp(log_gain, -2, 3).exp()
    band_gains = [
        soft_clamp((log_gain + boost).clamp_max(4).exp(), 1, max_gain)
        for boost in log_boosts.split(1, dim=1)
    ]
    # Summation by parts: each level is weighted by the step from one band's gain to the next.
    steps = [coarser - finer for finer, coarser in pairwise([*band_gains, background_gain])]
    side = levels[0].shape[-1]
    gain, offset, *steps = (spline(plane, side) for plane in (band_gains[0], shift / 4, *steps))
    for step, level in zip(steps, levels, strict=True):
        offset = torch.addcmul(offset, step, level)
    return gain, offset, band_gains[-1]
