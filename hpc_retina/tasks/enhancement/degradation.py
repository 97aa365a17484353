"""Ways to degrade a good photograph, so that an enhancer can be scored against the original.

| Kind | Imitates | Used for |
|---|---|---|
| `standard` | uneven light, spots and blur (Shen et al. 2021) | training and scoring |
| `cataract` | scatter and yellowing in the lens | validation, never training |
| `blink` | an eyelid's shadow, underexposure, motion and noise | final tests and searches |
| `dim` | underexposure, floaters and a grey veil | the test for false haemorrhages |

A kind is a table of parameter ranges and a function of (N, 3, S, S) images in [0, 1], their
(N, 1, S, S) masks and one (N,) tensor per parameter. Lengths and positions are fractions of the
side, measured from the centre, so that the same parameters mean the same at any size.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

Parameters = Mapping[str, Tensor]

_PUBLISHED_SIDE = 512
_LIGHT_GRID = 128
"""Smooth light is drawn at no more than this side and enlarged, to spare camera-size images."""
_MAX_SPOTS = 10
_FLOATERS = 4


@dataclass(frozen=True)
class Degradation:
    """One kind of degradation: the ranges of its parameters, and its effect on images."""

    ranges: Mapping[str, tuple[float, float] | range]
    """Each parameter is uniform over an interval, or over a `range` of integers."""
    effect: Callable[[Tensor, Tensor, Parameters], Tensor]

    def parameters(self, uniform: Tensor) -> dict[str, Tensor]:
        """Turn (N, len(ranges)) draws from U(0, 1) into parameters."""
        return {
            name: (span.start + draw * len(span)).floor().clamp_max(span[-1])
            if isinstance(span, range)
            else span[0] + draw * (span[1] - span[0])
            for (name, span), draw in zip(self.ranges.items(), uniform.unbind(1), strict=True)
        }

    def seeded(
        self, image_ids: Sequence[str], seed: int, device: torch.device | None = None
    ) -> dict[str, Tensor]:
        """Each image's parameters depend on nothing but its id and the seed."""
        digests = (hashlib.sha256(f"{seed}:{name}".encode()).digest() for name in image_ids)
        draws = [np.random.default_rng(int.from_bytes(d)).random(len(self.ranges)) for d in digests]
        return self.parameters(torch.tensor(np.array(draws), dtype=torch.float32, device=device))

    def __call__(self, images: Tensor, mask: Tensor, parameters: Parameters) -> Tensor:
        columns = {name: value.view(-1, 1, 1, 1) for name, value in parameters.items()}
        return torch.lerp(images, self.effect(images, mask, columns).clamp(0, 1), mask)


def degrade_photograph(
    image: NDArray[np.uint8], mask: NDArray[np.bool_], kind: str, image_id: str, seed: int
) -> tuple[NDArray[np.uint8], dict[str, float]]:
    """One (S, S, 3) photograph degraded inside its (S, S) mask, and the parameters drawn."""
    degradation = KINDS[kind]
    parameters = degradation.seeded([image_id], seed)
    pixels = torch.tensor(image).permute(2, 0, 1)[None].contiguous() / 255
    degraded = degradation(pixels, torch.tensor(mask)[None, None].float(), parameters)
    rounded = degraded[0].mul_(255).round_().byte().permute(1, 2, 0).contiguous()
    return rounded.numpy(), {name: value.item() for name, value in parameters.items()}


def _standard(images: Tensor, mask: Tensor, p: Parameters) -> Tensor:
    images = (images * p["brightness"]).clamp(0, 1)
    images = torch.lerp(_grey(images).mean((2, 3), True), images, p["contrast"]).clamp(0, 1)
    images = torch.lerp(_grey(images), images, p["saturation"]).clamp(0, 1)
    images = (images + _halo(images, p)).clamp(0, 1)
    images = (images - _shadow(images, mask, p)).clamp(0, 1)
    images = (images + _spots(images, p)).clamp(0, 1)
    sigma = p["blur_sigma"]
    width, height = (_odd(sigma * p[name]) for name in ("blur_width", "blur_height"))
    return blur(images, sigma, width, height, reach=7 / 2 / _PUBLISHED_SIDE)


def _halo(images: Tensor, p: Parameters) -> Tensor:
    x, y, inner = p["halo_x"], p["halo_y"], p["halo_inner"]
    farthest = 2 * torch.hypot(0.5 + x.abs(), 0.5 + y.abs())
    outer = 1 + p["halo_outer"] * (farthest - 1) + 0.5 + torch.maximum(x, y)
    distance = distance_from(x, y, min(images.shape[-1], _LIGHT_GRID))
    ring = ((distance > inner / 2) & (distance <= outer / 2)).float()
    side = 1 + 2 * torch.maximum(x.abs(), y.abs()) - inner
    ring = blur(ring, 2 * side / 3, side, side, reach=0.25)
    tints = ((141, 177), (238, 195), (238, 147))
    tint = torch.cat([a + (b - a) * p["halo_tint"] for a, b in tints], dim=1) / 255
    return enlarge(ring, images) * (tint * images.mean((1, 2, 3), True))


def _shadow(images: Tensor, mask: Tensor, p: Parameters) -> Tensor:
    level = field_mean(images, mask).mean(1, True)
    depth = (0.261 + level * p["shadow_depth"]) * (level > 0.25)
    diameter = p["shadow_diameter"]
    distance = distance_from(p["shadow_x"], p["shadow_y"], min(images.shape[-1], _LIGHT_GRID))
    width, height = diameter * p["shadow_blur_width"], diameter * p["shadow_blur_height"]
    disc = (distance <= diameter / 2).float()
    disc = blur(disc, 0.8 * torch.maximum(width, height), width, height, reach=0.27)
    return enlarge(disc * depth, images)


def _spots(images: Tensor, p: Parameters) -> Tensor:
    """Bright discs. Their published blur is nearly a box, so it is drawn as a sloping edge."""
    side = images.shape[-1]
    light = torch.zeros_like(images[:, :1])
    for spot in range(_MAX_SPOTS):
        x, y, diameter = (p[f"spot{spot}_{name}"] for name in ("x", "y", "diameter"))
        u = diameter * _PUBLISHED_SIDE / 25
        peak = (1.56 - u) * (1 - torch.exp(-0.3 * u * (0.5 + u))) * (spot < p["spots"])
        edge = (((10 + 40 * u) / 4.5 / _PUBLISHED_SIDE).square() + side**-2).sqrt()
        light += peak * (0.5 + (diameter / 2 - distance_from(x, y, side)) / edge).clamp_(0, 1)
    return light


def _cataract(images: Tensor, mask: Tensor, p: Parameters) -> Tensor:
    """A cloudy lens passes part of the light, spreads the rest widely, and absorbs blue."""
    side = min(images.shape[-1], _LIGHT_GRID)
    small = F.interpolate(torch.cat([images * mask, mask], dim=1), (side, side), mode="area")
    spread = gaussian_blur(small, p["scatter_sigma"], reach=0.4)
    scattered = spread[:, :3] / spread[:, 3:].clamp_min(1e-4)
    nucleus = torch.exp(-(distance_from(p["opacity_x"], p["opacity_y"], side) / 0.35).square())
    opacity = p["opacity"] * (0.7 + 0.3 * nucleus)
    haze = opacity * (scattered + p["backscatter"] * nucleus)
    sharp = gaussian_blur(images, p["blur_sigma"], reach=0.02)
    absorbed = torch.cat([share * p["yellowing"] for share in (0.2, 0.4, 1.0)], dim=1)
    return (sharp * enlarge(1 - opacity, images) + enlarge(haze, images)) * (1 - absorbed)


def _blink(images: Tensor, mask: Tensor, p: Parameters) -> Tensor:
    """The eye moves as a lid closes over the pupil, and too little light reaches the sensor."""
    axis = _axis(images.shape[-1], images.device)
    x, y = torch.broadcast_tensors(axis, axis[:, None])
    steps = 9
    moved = torch.zeros_like(images)
    for step in range(steps):
        shift = p["motion"] * (step / (steps - 1) - 0.5)
        to = (x + shift * p["motion_angle"].cos(), y + shift * p["motion_angle"].sin())
        grid = 2 * torch.stack(to, dim=-1)[:, 0]
        moved += F.grid_sample(images, grid, padding_mode="border", align_corners=False) / steps
    across = x * p["lid_angle"].cos() + y * p["lid_angle"].sin()
    lit = 1 - p["lid_depth"] * torch.sigmoid((across - p["lid_edge"]) / p["lid_softness"])
    exposed = (moved * lit * p["exposure"]) ** p["gamma"]
    draws = [
        np.random.default_rng(int(seed)).standard_normal(images.shape[1:], dtype=np.float32)
        for seed in p["noise_seed"].flatten()
    ]
    return exposed + p["noise"] * exposed.sqrt() * torch.from_numpy(np.stack(draws)).to(images)


def _dim(images: Tensor, mask: Tensor, p: Parameters) -> Tensor:
    """Too little light, soft shadows that darken all colours alike, and a grey veil."""
    light = p["exposure"]
    for floater in range(_FLOATERS):
        x, y, sigma = (p[f"floater{floater}_{name}"] for name in ("x", "y", "sigma"))
        shape = torch.exp(-0.5 * (distance_from(x, y, images.shape[-1]) / sigma).square())
        light = light * (1 - 0.3 * shape)
    return images * light + p["veil"]


def blur(images: Tensor, sigma: Tensor, width: Tensor, height: Tensor, reach: float) -> Tensor:
    """Filter each image with its own Gaussian, cut off at `width` by `height`.

    `reach` bounds half of either side. It is given, not found, so that a GPU is never waited for.
    """
    count, channels, side, _ = images.shape
    radius = min(math.ceil(reach * side), side - 1)
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    bell = torch.exp(-0.5 * (offsets / (sigma * side)).square())

    def taps(extent: Tensor) -> Tensor:
        weights = bell * ((extent * side).clamp_min(1) / 2 + 0.5 - offsets.abs()).clamp(0, 1)
        return (weights / weights.sum(-1, True)).repeat_interleave(channels, dim=0)

    planes = F.pad(images.reshape(1, -1, side, side), (radius,) * 4, mode="reflect")
    planes = F.conv2d(planes, taps(width), groups=count * channels)
    return F.conv2d(planes, taps(height).mT, groups=count * channels).view(images.shape)


def gaussian_blur(images: Tensor, sigma: Tensor, reach: float) -> Tensor:
    return blur(images, sigma, 6 * sigma, 6 * sigma, reach)


def distance_from(x: Tensor, y: Tensor, side: int) -> Tensor:
    """(N, 1, side, side) distances from (N, 1, 1, 1) points."""
    axis = _axis(side, x.device)
    return ((axis - x).square() + (axis[:, None] - y).square()).sqrt()


def enlarge(maps: Tensor, like: Tensor) -> Tensor:
    if maps.shape[-2:] == like.shape[-2:]:
        return maps
    return F.interpolate(maps, like.shape[-2:], mode="bilinear")


def field_mean(images: Tensor, mask: Tensor) -> Tensor:
    """(N, C, 1, 1) means over the field of view."""
    return (images * mask).sum((2, 3), True) / mask.sum((2, 3), True).clamp_min(1)


def _axis(side: int, device: torch.device) -> Tensor:
    return (torch.arange(side, device=device) + 0.5) / side - 0.5


def _grey(images: Tensor) -> Tensor:
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def _odd(length: Tensor) -> Tensor:
    """Kernel sides are whole, odd numbers of pixels at the published size."""
    return (2 * (length * _PUBLISHED_SIDE / 2).floor() + 1) / _PUBLISHED_SIDE


KINDS = {
    "standard": Degradation(
        {
            "brightness": (0.7, 1.2),
            "contrast": (0.6, 1.4),
            "saturation": (0.6, 1.4),
            "halo_x": (-1 / 8, 1 / 8),
            "halo_y": (-1 / 8, 1 / 8),
            "halo_inner": (0.75, 1.0),
            "halo_outer": (0.0, 1.0),
            "halo_tint": range(2),
            "shadow_x": (-1 / 4, 1 / 4),
            "shadow_y": (-1 / 8, 1 / 8),
            "shadow_diameter": (0.4, 0.7),
            "shadow_depth": (0.05, 0.06),
            "shadow_blur_width": (0.55, 0.75),
            "shadow_blur_height": (0.55, 0.75),
            "spots": range(5, _MAX_SPOTS + 1),
            **{
                f"spot{spot}_{name}": span
                for spot in range(_MAX_SPOTS)
                for name, span in (
                    ("x", (-0.45, 0.45)),
                    ("y", (-0.45, 0.45)),
                    ("diameter", (6 / _PUBLISHED_SIDE, 25 / _PUBLISHED_SIDE)),
                )
            },
            "blur_sigma": (5 / _PUBLISHED_SIDE, 15 / _PUBLISHED_SIDE),
            "blur_width": (1 / 3, 1 / 2),
            "blur_height": (1 / 3, 1 / 2),
        },
        _standard,
    ),
    "cataract": Degradation(
        {
            "opacity": (0.35, 0.75),
            "opacity_x": (-0.15, 0.15),
            "opacity_y": (-0.15, 0.15),
            "scatter_sigma": (0.06, 0.14),
            "backscatter": (0.1, 0.4),
            "yellowing": (0.0, 0.4),
            "blur_sigma": (0.002, 0.006),
        },
        _cataract,
    ),
    "blink": Degradation(
        {
            "lid_angle": (0.0, 2 * math.pi),
            "lid_edge": (0.0, 0.3),
            "lid_softness": (0.04, 0.12),
            "lid_depth": (0.4, 0.8),
            "exposure": (0.6, 1.0),
            "gamma": (1.0, 1.3),
            "motion": (0.005, 0.025),
            "motion_angle": (0.0, math.pi),
            "noise": (0.0, 0.015),
            "noise_seed": range(2**20),
        },
        _blink,
    ),
    "dim": Degradation(
        {
            "exposure": (0.3, 0.6),
            "veil": (0.02, 0.07),
            **{
                f"floater{floater}_{name}": span
                for floater in range(_FLOATERS)
                for name, span in (
                    ("x", (-0.3, 0.3)),
                    ("y", (-0.3, 0.3)),
                    ("sigma", (0.012, 0.035)),
                )
            },
        },
        _dim,
    ),
}
