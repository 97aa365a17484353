"""Good photographs spoilt on the fly, for the paired term.

A model shown one degradation learns to invert that formula. So most images here get a mixture of
random smooth fields instead. The `cataract` and `blink` kinds are never used: they are the check
that the model learnt something general.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.nn.filters import field_smooth, shrink
from hpc_retina.tasks.enhancement.degradation import (
    KINDS,
    distance_from,
    enlarge,
    field_mean,
    gaussian_blur,
)
from hpc_retina.training.step import Step

_GRID = 16


def random_degradation(images: Tensor, mask: Tensor, standard_share: float, step: Step) -> Tensor:
    """Degrade `standard_share` of the global batch by the published model, the rest at random."""
    count = min(max(round(step.batch_size * standard_share) - step.share.start, 0), len(images))
    standard = KINDS["standard"]
    parameters = standard.parameters(step.uniform(len(standard.ranges))[:count])
    parts = [standard(images[:count], mask[:count], parameters)] if count else []
    if count < len(images):
        rest = replace(step, share=slice(step.share.start + count, step.share.stop))
        parts.append(_random_faults(images[count:], mask[count:], rest))
    return (torch.cat(parts) * 255).round() / 255


def _random_faults(images: Tensor, mask: Tensor, step: Step) -> Tensor:
    """Defocus, uneven light, a dark patch, a veil, stray light, flare and noise, by chance."""

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * step.uniform(channels, 1, 1)

    def chance(probability: float) -> Tensor:
        return uniform(0, 1) < probability

    def field(knots: int) -> Tensor:
        noise = step.normal(1, knots, knots)
        return F.interpolate(noise, _GRID, mode="bicubic", align_corners=True)

    def distance(spread: float) -> Tensor:
        return distance_from(uniform(-spread, spread), uniform(-spread, spread), _GRID)

    patch = torch.exp(-((distance(0.35) / uniform(0.12, 0.4)) ** uniform(2, 4)))
    light = (field(3) * uniform(0, 0.45) * chance(0.7)).clamp_max(0.4).exp()
    light = light * (1 - patch * uniform(0.4, 0.95) * chance(0.55))
    light = light * (uniform(-1.6, 0.4) * chance(0.4)).exp()
    lit_well = chance(0.5)  # or haze alone would always be taken for a sign of underexposure
    light = torch.where(lit_well, 1, light)

    # A veil has mostly the eye's own colour. Were it any colour, the model would learn to trust
    # none, and would paint every eye the average one.
    colour = field_mean(images, mask) * light.mean((2, 3), True)
    # Nor does a veil flatten all scales alike: it may leave much of the coarse shading.
    coverage = shrink(mask, _GRID)
    shading = field_smooth(shrink(images, _GRID) / coverage.clamp_min(0.1), coverage, 1.0)
    colour = torch.lerp(colour, shading * light, uniform(0, 1.5).clamp_max(1))
    level = colour.mean(1, True)
    foreign = level * uniform(1, 2) * uniform(0.85, 1.15, 3)
    tint = torch.lerp(colour, foreign, uniform(0, 1) * chance(0.4)) * (field(4) * 0.1).exp()
    veil = (
        uniform(0.2, 0.75) * (chance(0.4) | (lit_well & chance(0.7))) * (field(3) * 0.15).exp()
    ).clamp_max(0.85)
    rim = torch.sigmoid((distance(0.18) - uniform(0.38, 0.58)) / uniform(0.025, 0.08))
    flare = (rim * uniform(0.1, 0.8) * chance(0.3) * uniform(0.75, 1.1, 3)).clamp_max(0.85)
    gain = light * (1 - veil) * (1 - flare / 2)
    stray = uniform(0, 0.1) * chance(0.3) * (1 + field(3) / 2).relu()
    offset = veil * tint + flare * (0.3 + level) + stray

    sigma = 1e-4 + uniform(0.002, 0.009) * chance(0.5)
    spoilt = gaussian_blur(images, sigma, reach=0.025) * enlarge(gain, images)
    spoilt = (
        spoilt + enlarge(offset, images) + step.normal(1, *images.shape[2:]) * uniform(0, 0.003)
    )
    return torch.lerp(images, spoilt.clamp(0, 1), mask)
