"""Good photographs degraded on the fly, for the paired loss.

A model that sees one degradation learns to invert that formula. So most images here get a mixture
of random smooth faults instead. The `cataract`, `blink` and `dim` kinds are never used, although
these faults imitate the same causes.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.nn.filters import field_smooth, shrink
from hpc_retina.tasks.enhancement.config import EnhancerConfig
from hpc_retina.tasks.enhancement.degradation import (
    KINDS,
    distance_from,
    enlarge,
    field_mean,
    gaussian_blur,
)
from hpc_retina.training.step import Step

_GRID = 16
"""The side at which smooth faults are drawn."""
_SHADOWS = 3


def random_degradation(images: Tensor, mask: Tensor, config: EnhancerConfig, step: Step) -> Tensor:
    """Degrade `standard_share` of the global batch by the published model, the rest at random."""
    standard_rows = round(step.batch_size * config.standard_share)
    count = min(max(standard_rows - step.share.start, 0), len(images))
    standard = KINDS["standard"]
    parameters = standard.parameters(step.uniform(len(standard.ranges))[:count])
    parts = [standard(images[:count], mask[:count], parameters)] if count else []
    if count < len(images):
        # Some workers skip this branch, so it must not advance the step's own generator.
        share = slice(step.share.start + count, step.share.stop)
        rest = replace(step, share=share, generator=step.generator.clone_state())
        faults = _faults_by_cause if config.random_faults == "by-cause" else _mixed_faults
        parts.append(faults(images[count:], mask[count:], _Draws(rest)))
    return (torch.cat(parts) * 255).round() / 255


def jitter_colour(images: Tensor, spread: float, step: Step) -> Tensor:
    """Vary saturation, exposure, white balance and vignetting, as cameras and eyes do."""
    if not spread:
        return images
    fading = (4 * spread * step.uniform(1, 1, 1)).clamp_max(0.8)
    faded = torch.lerp(images, images.mean(1, keepdim=True), fading)
    # A pale camera is not a dark one, so red keeps its level.
    red, faded_red = (x[:, :1].mean((2, 3), True) + 1e-3 for x in (images, faded))
    exposure, vignetting, balance = (spread * step.normal(5, 1, 1)).split([1, 1, 3], dim=1)
    centre = torch.zeros_like(exposure)
    radius = 2 * distance_from(centre, centre, images.shape[-1])
    light = (exposure + balance / 3 + 2 * vignetting.abs() * (0.5 - radius.square())).exp()
    return (faded * (red / faded_red * light)).clamp(0, 1)


@dataclass(frozen=True)
class _Draws:
    """Random values for each image, shaped to broadcast over (N, C, H, W)."""

    step: Step

    def uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * self.step.uniform(channels, 1, 1)

    def chance(self, probability: float) -> Tensor:
        return self.uniform(0, 1) < probability

    def field(self, knots: int = 3) -> Tensor:
        """A smooth random map with a spread of about one."""
        noise = self.step.normal(1, knots, knots)
        return F.interpolate(noise, _GRID, mode="bicubic", align_corners=True)

    def distance(self, spread: float, side: int = _GRID) -> Tensor:
        """From a point within `spread` of the centre."""
        return distance_from(self.uniform(-spread, spread), self.uniform(-spread, spread), side)


def _faults_by_cause(images: Tensor, mask: Tensor, draws: _Draws) -> Tensor:
    """Each image is hazy, underexposed or unevenly lit, and by chance has other faults too."""
    uniform, chance = draws.uniform, draws.chance
    main_fault = uniform(0, 1)
    hazy = (main_fault < 0.38) | chance(0.12)
    dim = ((main_fault >= 0.38) & (main_fault < 0.72)) | chance(0.06)
    uneven = (main_fault >= 0.72) | (dim & chance(0.3)) | chance(0.05)

    patch = torch.exp(-((draws.distance(0.4) / uniform(0.12, 0.45)) ** uniform(2, 4)))
    light = (draws.field() * uniform(0, 0.4) * uneven).clamp_max(0.4).exp()
    light = light * (1 - patch * uniform(0.4, 0.95) * uneven * chance(0.75))
    light = light * torch.where(dim, uniform(0.2, 0.7), 1)

    # A veil is mostly the eye's own light, spread widely. If it had any colour, the model would
    # learn to trust none, and would give every eye the average one.
    shading = _shading(images, mask, 1.4)
    scattered = light * torch.lerp(
        field_mean(images, mask), shading, uniform(0.3, 1.6).clamp_max(1)
    )
    core = torch.exp(-(draws.distance(0.2) / uniform(0.25, 0.55)).square())
    glow = torch.lerp(0.6 * (1 + 0.3 * draws.field()).relu(), core, uniform(0, 2).clamp_max(1))
    veil = hazy * uniform(0.25, 0.8) * (1 - uniform(0, 0.4) * (1 - glow))
    reflected = veil * uniform(0, 0.45) * glow * uniform(0.95, 1.05, 3)
    yellowing = 1 - hazy * chance(0.8) * uniform(0, 0.45) * uniform(0, 1, 3).sort(1).values

    rim = torch.sigmoid((draws.distance(0.18) - uniform(0.38, 0.58)) / uniform(0.025, 0.08))
    has_flare = (uneven & chance(0.45)) | chance(0.05)
    flare = (rim * has_flare * uniform(0.1, 0.8) * uniform(0.75, 1.1, 3)).clamp_max(0.85)
    flare_light = flare * (0.3 + scattered.mean((1, 2, 3), True))
    stray = (dim | uneven) * chance(0.7) * uniform(0, 0.1) * uniform(0.8, 1.2, 3)
    stray = stray * (1 + draws.field() * uniform(0, 0.3)).relu()
    washout = chance(0.08) * uniform(0.1, 0.55)

    gain = light * (1 - veil) * (1 - flare / 2) * yellowing * (1 - washout / 2)
    offset = (veil * scattered + reflected + flare_light + stray) * yellowing
    offset = offset + washout * uniform(0.85, 1.15, 3)
    defocus = 1e-4 + uniform(0.001, 0.007) * chance(0.5)
    degraded = gaussian_blur(images * _grey_shadows(images.shape[-1], draws), defocus, reach=0.02)
    degraded = degraded * enlarge(gain, images) + enlarge(offset, images)
    degraded = degraded + draws.step.normal(1, *images.shape[2:]) * uniform(0, 0.004)
    return torch.lerp(images, degraded.clamp(0, 1), mask)


def _mixed_faults(images: Tensor, mask: Tensor, draws: _Draws) -> Tensor:
    """Defocus, uneven light, a dark patch, a veil, stray light, flare and noise, each by chance."""
    uniform, chance = draws.uniform, draws.chance
    patch = torch.exp(-((draws.distance(0.35) / uniform(0.12, 0.4)) ** uniform(2, 4)))
    light = (draws.field() * uniform(0, 0.45) * chance(0.7)).clamp_max(0.4).exp()
    light = light * (1 - patch * uniform(0.4, 0.95) * chance(0.55))
    light = light * (uniform(-1.6, 0.4) * chance(0.4)).exp()
    lit_well = chance(0.5)  # or haze alone would always be taken for a sign of underexposure
    light = torch.where(lit_well, 1, light)

    colour = field_mean(images, mask) * light.mean((2, 3), True)
    colour = torch.lerp(colour, _shading(images, mask, 1.0) * light, uniform(0, 1.5).clamp_max(1))
    level = colour.mean(1, True)
    foreign = level * uniform(1, 2) * uniform(0.85, 1.15, 3)
    tint = torch.lerp(colour, foreign, uniform(0, 1) * chance(0.4)) * (draws.field(4) * 0.1).exp()
    veil = uniform(0.2, 0.75) * (chance(0.4) | (lit_well & chance(0.7)))
    veil = (veil * (draws.field() * 0.15).exp()).clamp_max(0.85)
    rim = torch.sigmoid((draws.distance(0.18) - uniform(0.38, 0.58)) / uniform(0.025, 0.08))
    flare = (rim * uniform(0.1, 0.8) * chance(0.3) * uniform(0.75, 1.1, 3)).clamp_max(0.85)
    stray = uniform(0, 0.1) * chance(0.3) * (1 + draws.field() / 2).relu()

    gain = light * (1 - veil) * (1 - flare / 2)
    offset = veil * tint + flare * (0.3 + level) + stray
    degraded = gaussian_blur(images, 1e-4 + uniform(0.002, 0.009) * chance(0.5), reach=0.025)
    degraded = degraded * enlarge(gain, images) + enlarge(offset, images)
    degraded = degraded + draws.step.normal(1, *images.shape[2:]) * uniform(0, 0.003)
    return torch.lerp(images, degraded.clamp(0, 1), mask)


def _shading(images: Tensor, mask: Tensor, sigma: float) -> Tensor:
    """The coarse light of each image, on the grid of the faults."""
    coverage = shrink(mask, _GRID)
    return field_smooth(shrink(images, _GRID) / coverage.clamp_min(0.1), coverage, sigma)


def _grey_shadows(side: int, draws: _Draws) -> Tensor:
    """The share of light that passes a few floaters or specks of dust."""
    shadows = []
    for _ in range(_SHADOWS):
        shape = torch.exp(-0.5 * (draws.distance(0.35, side) / draws.uniform(0.01, 0.04)).square())
        shadows.append(1 - draws.chance(0.3) * draws.uniform(0.1, 0.4) * shape)
    return torch.stack(shadows).prod(0)
