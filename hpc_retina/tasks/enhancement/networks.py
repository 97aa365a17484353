"""The enhancer's generators and its critic.

A generator never emits a picture, only a correction: `enhanced = gain * photograph + offset`.
Both maps can be enlarged, which is how a model serves photographs larger than it was trained on.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.nn.attention import ChannelAttention
from hpc_retina.nn.filters import shrink, smooth, spline
from hpc_retina.tasks.enhancement.degradation import field_mean
from hpc_retina.training.devices import channels_last
from hpc_retina.training.method import Model
from hpc_retina.training.precision import mixed_precision

MAX_GAIN = 8.0
"""Detail is never amplified further: beyond this there is only sensor and JPEG noise to find."""


class ResidualBlock(nn.Module):
    def __init__(self, width: int, attention_kernel: int | None) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.attention = ChannelAttention(attention_kernel) if attention_kernel else nn.Identity()

    def forward(self, features: Tensor, slope: Tensor) -> Tensor:
        change: Tensor = self.attention(self.second(F.prelu(self.first(features), slope)))
        return features + change


class Blocks(nn.ModuleList):
    def __init__(self, count: int, width: int, attention_kernel: int | None) -> None:
        super().__init__(ResidualBlock(width, attention_kernel) for _ in range(count))

    def forward(self, features: Tensor, slope: Tensor) -> Tensor:
        for block in self:
            features = block(features, slope)
        return features


class UNet(nn.Module):
    """OTE-GAN's U-shaped network, for any number of levels. One PReLU slope serves every block."""

    def __init__(
        self, inputs: int, outputs: int, widths: Sequence[int], depth: int, attention: bool
    ) -> None:
        super().__init__()
        kernels = [3 + 2 * level if attention else None for level in range(len(widths))]
        falling = list(zip(widths, kernels, strict=True))
        rising = list(zip(widths, reversed(kernels), strict=True))
        self.slope = nn.Parameter(torch.full((1,), 0.25))
        self.stem = nn.Conv2d(inputs, widths[0], 3, padding=1, bias=False)
        self.entry = Blocks(1, *falling[0])
        self.encoder = nn.ModuleList(Blocks(depth, *level) for level in falling)
        self.decoder = nn.ModuleList(Blocks(depth, *level) for level in rising)
        self.skips = nn.ModuleList(Blocks(1, *level) for level in rising[:-1])
        self.down = nn.ModuleList(nn.Conv2d(a, b, 1, bias=False) for a, b in pairwise(widths))
        self.up = nn.ModuleList(nn.Conv2d(b, a, 1, bias=False) for a, b in pairwise(widths))
        self.head = nn.Conv2d(widths[0], outputs, 1, bias=False)
        channels_last(self)

    @mixed_precision
    def forward(self, inputs: Tensor) -> Tensor:
        stem = self.stem(inputs.contiguous(memory_format=torch.channels_last))
        levels = [self.encoder[0](self.entry(stem, self.slope), self.slope)]
        for level, down in enumerate(self.down, start=1):
            halved = F.avg_pool2d(levels[-1], 2, ceil_mode=True)  # What bilinear halving is.
            levels.append(self.encoder[level](down(halved), self.slope))
        features = self.decoder[-1](levels.pop(), self.slope)
        for level, skip in reversed(list(enumerate(levels))):
            # The 1x1 convolution commutes with enlarging, and costs a quarter before it.
            features = F.interpolate(self.up[level](features), skip.shape[-2:], mode="bilinear")
            features = features.to(skip.dtype) + self.skips[level](skip, self.slope)
            features = self.decoder[level](features, self.slope)
        outputs: Tensor = self.head(features)
        return outputs


class Enhancer(Model):
    """Enhances (N, 3, size, size) photographs in [0, 1] inside their (N, 1, size, size) masks."""

    def __init__(self, size: int, **spec: Any) -> None:
        super().__init__(size=size, **spec)
        self.size = size

    def correction(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The gain and the offset, each shaped as the images are."""
        raise NotImplementedError

    def forward(self, images: Tensor, mask: Tensor) -> Tensor:
        gain, offset = self.correction(images, mask)
        return torch.lerp(images, torch.addcmul(offset, gain, images).clamp(0, 1), mask)


class ResidualEnhancer(Enhancer):
    """The published generator: the network may add anything to any pixel."""

    architecture = "residual-enhancer"

    def __init__(self, size: int, widths: Sequence[int], depth: int, attention: bool) -> None:
        super().__init__(size, widths=widths, depth=depth, attention=attention)
        self.network = UNet(3, 3, widths, depth, attention)

    def correction(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(images), self.network(images)


class RelightingEnhancer(Enhancer):
    """Relights the background and amplifies the detail that is there, by smooth maps.

    The photograph is split into a smooth background and three bands of detail. From a reduced
    view, the network gives the background a gain and an offset per colour, each band a gain of at
    least one, and dark detail a further one. The maps are too coarse to draw a vessel or to paint
    over a small lesion, and an untrained network is the identity.
    """

    architecture = "relighting-enhancer"
    BANDS = 3

    def __init__(
        self, size: int, widths: Sequence[int], depth: int, attention: bool, view: int, knots: int
    ) -> None:
        super().__init__(
            size, widths=widths, depth=depth, attention=attention, view=view, knots=knots
        )
        self.view = min(view, size)
        self.knots = min(knots, self.view)
        self.network = UNet(10 + self.BANDS, 8 + self.BANDS, widths, depth, attention)
        nn.init.zeros_(self.network.head.weight)

    def correction(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        smoothed = self._smoothed(images, mask)
        view = self._view(images, mask, smoothed)
        raw = self.network(view)
        strength = 2 * field_mean(raw[:, :1], view[:, :1]).sigmoid()
        maps = spline(shrink(raw[:, 1:] * strength, self.knots), self.view)
        log_gain, shift, deepening, log_boosts = maps.split([3, 3, 1, self.BANDS], dim=1)
        light_gain = _within(log_gain, -2, 3).exp()
        band_gains = [
            _within((log_gain + boost).clamp_max(4).exp(), 1, MAX_GAIN)
            for boost in log_boosts.split(1, dim=1)
        ]
        # Summed by parts: each smoothed image is weighted by the step from one gain to the next.
        steps = [coarser - finer for finer, coarser in pairwise([*band_gains, light_gain])]
        gain, offset, *steps = (
            spline(plane, self.size) for plane in (band_gains[0], shift / 4, *steps)
        )
        for step, level in zip(steps, smoothed, strict=True):
            offset = torch.addcmul(offset, step, level)
        # Vessels and red lesions are darker than their ground, while dust and glare are brighter.
        depth = spline(_within(deepening, 0, 1) * band_gains[-1], self.size)
        return gain, torch.addcmul(offset, depth, -(smoothed[-1] - images).relu() * mask)

    def _smoothed(self, images: Tensor, mask: Tensor) -> list[Tensor]:
        """Ever smoother copies, averaged within the field so that its rim leaves no halo."""
        planes = torch.cat([images * mask, mask], dim=1)
        levels = []
        for band in range(self.BANDS):
            planes = smooth(planes, 2**band * max(self.size / 128, 0.7))
            levels.append(planes[:, :3] / planes[:, 3:].clamp_min(1e-4))
        return levels

    def _view(self, images: Tensor, mask: Tensor, smoothed: list[Tensor]) -> Tensor:
        """What the network sees: the field, its colours, and how much detail each band holds."""
        greens = [level[:, 1:2] for level in (images, *smoothed)]
        detail = [(finer - coarser).abs() for finer, coarser in pairwise(greens)]
        planes = torch.cat([mask, images * mask, *(band * mask for band in detail)], dim=1)
        planes = shrink(planes, self.view)
        field = planes[:, :1]
        colour, energy = (planes[:, 1:] / field.clamp_min(1e-4)).split([3, self.BANDS], dim=1)
        features = [
            4 * (colour - 0.35),
            6 * (colour - field_mean(colour, field)),
            (colour + 0.02).log() + 1,
            1.5 * ((energy + 0.001).log() + 5),
        ]
        return torch.cat([field, torch.cat(features, dim=1) * field], dim=1)


class Critic(nn.Module):
    """Strided convolutions and two dense layers. Small images take only the layers that fit."""

    def __init__(self, size: int, widths: Sequence[int]) -> None:
        super().__init__()
        widths = widths[: size.bit_length() - 1]
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([3, *widths]):
            layers += [nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), nn.LeakyReLU(0.2)]
        features = widths[-1] * (size >> len(widths)) ** 2
        dense = [nn.Flatten(), nn.Linear(features, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1)]
        self.layers = nn.Sequential(*layers, *dense)
        channels_last(self)

    @mixed_precision
    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.layers(images.contiguous(memory_format=torch.channels_last))
        return scores[:, 0]


def _within(values: Tensor, low: float, high: float) -> Tensor:
    """Clamp, but pass the gradients that lead back inside, or a map at its limit would stay."""
    clamped = values.detach().clamp(low, high)
    if not values.requires_grad:
        return clamped
    excess = values.detach() - clamped
    passed = clamped + (values - values.detach())
    passed.register_hook(lambda gradient: gradient * (gradient * excess >= 0))
    return passed
