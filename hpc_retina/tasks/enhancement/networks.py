"""The base class of enhancers, and the generator and critic of OTE-GAN (Zhu et al. 2023).

An enhancer returns a correction and not a picture: `enhanced = gain * photograph + offset`. Both
maps can be enlarged, so a model also serves photographs that are larger than its training size.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.errors import UserError
from hpc_retina.nn.attention import ChannelAttention
from hpc_retina.tasks.enhancement.inference import apply_correction, enhance_in_place
from hpc_retina.tasks.python_inputs import Picture, require_unit_images
from hpc_retina.tasks.source_photograph import SourcePhotograph
from hpc_retina.training.devices import channels_last
from hpc_retina.training.method import Model
from hpc_retina.training.precision import mixed_precision


class ResidualBlock(nn.Module):
    """Two convolutions and optional channel attention, added to their input."""

    def __init__(self, width: int, attention_kernel: int | None) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.attention = ChannelAttention(attention_kernel) if attention_kernel else nn.Identity()

    def forward(self, features: Tensor, slope: Tensor) -> Tensor:
        change: Tensor = self.attention(self.second(F.prelu(self.first(features), slope)))
        return features + change


class Blocks(nn.ModuleList):
    """Residual blocks in a row."""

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
            halved = F.avg_pool2d(levels[-1], 2, ceil_mode=True)  # the same as bilinear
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

    safeguarded: ClassVar[bool] = True
    """Whether `safeguards` limit its correction. Published baselines stay as published."""
    repairs: ClassVar[bool] = False
    """Whether `reflections` are removed first, and blur is undone by `deconvolution`."""

    def __init__(self, size: int, **spec: Any) -> None:
        super().__init__(size=size, **spec)
        self.size = size

    def enhance(self, picture: Picture, strength: float = 1) -> np.ndarray:
        """Enhance a path, a PIL image or a uint8 array of any size, as `enhance --files` does.

        Returns uint8 (H, W, 3), upright. `strength` blends from the input (0) to all of the
        enhancement (1).
        """
        if not 0 <= strength <= 1:
            raise UserError(f"The strength must be from 0 to 1, and this one is {strength}.")
        photo = SourcePhotograph.of(picture)
        enhance_in_place(self, photo, strength)
        return np.array(photo.image)

    def working_size(self, side: int) -> int:
        """The size at which `correction` takes a photograph of `side` px."""
        return self.size

    def correction(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The gain and the offset, each with the shape of the images."""
        raise NotImplementedError

    def forward(self, images: Tensor, mask: Tensor) -> Tensor:
        """The enhanced images without safeguards, for training."""
        if not self.training:
            require_unit_images(images, "model.enhance(picture)")
        return apply_correction(images, mask, *self.correction(images, mask))


class ResidualEnhancer(Enhancer):
    """The generator of OTE-GAN and OTT-GAN, which may add anything to any pixel."""

    architecture = "residual-enhancer"
    safeguarded = False

    def __init__(self, size: int, widths: Sequence[int], depth: int, attention: bool) -> None:
        super().__init__(size, widths=widths, depth=depth, attention=attention)
        self.network = UNet(3, 3, widths, depth, attention)

    def correction(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(images), self.network(images)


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


def soft_clamp(values: Tensor, low: float, high: float) -> Tensor:
    """Clamp, but pass the gradients that lead back inside, so that a value can leave its limit."""
    clamped = values.detach().clamp(low, high)
    if not values.requires_grad:
        return clamped
    excess = values.detach() - clamped
    passed = clamped + (values - values.detach())
    passed.register_hook(lambda gradient: gradient * (gradient * excess >= 0))
    return passed
