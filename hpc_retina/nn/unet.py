"""A U-Net for dense predictions, shaped for speed on a CPU.

A CPU is slow on wide planes with few channels. So the first convolution halves the image, and the
last one predicts the four pixels of each of its cells.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.training.precision import mixed_precision

_CHANNEL_FACTORS = (1, 1.5, 2, 3, 4, 6)


def level_channels(width: int, depth: int) -> list[int]:
    """The channels of `depth` levels, of which the finest has `width`."""
    return [round(width * factor) for factor in _CHANNEL_FACTORS[:depth]]


class ConvBlock(nn.Module):
    """Convolution, BatchNorm and ReLU.

    The filters are the rows of a matrix, since `Muon` takes only matrices.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride
        fan_in = kernel * kernel * inputs
        self.filters = nn.Parameter(torch.randn(outputs, fan_in) * fan_in**-0.5)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, planes: Tensor) -> Tensor:
        norm = self.norm
        if self.training:
            return F.relu_(norm(self._convolve(planes, self.filters, None)))
        # Folding the statistics into the filters saves a pass over the planes.
        assert norm.running_var is not None and norm.running_mean is not None
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = norm.bias - gain * norm.running_mean
        return F.relu_(self._convolve(planes, self.filters * gain[:, None], bias))

    def _convolve(self, planes: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
        weight = filters.unflatten(1, (self.kernel, self.kernel, -1)).permute(0, 3, 1, 2)
        return F.conv2d(planes, weight, bias, self.stride, (self.kernel - 1) // 2)


class UNet(nn.Module):
    """From (N, inputs, H, W) to (N, outputs, H, W), with one level for each of `channels`."""

    def __init__(self, inputs: int, outputs: int, channels: Sequence[int]) -> None:
        super().__init__()
        finest = channels[0]
        stem = nn.Sequential(ConvBlock(inputs, finest, 6, stride=2), ConvBlock(finest, finest))
        self.encoder = nn.ModuleList([stem])
        self.reducers = nn.ModuleList()
        self.decoder = nn.ModuleList()
        for fine, coarse in pairwise(channels):
            halving = ConvBlock(fine, coarse, stride=2)
            self.encoder.append(nn.Sequential(halving, ConvBlock(coarse, coarse)))
            self.reducers.append(nn.Conv2d(coarse, fine, 1, bias=False))
            self.decoder.append(ConvBlock(fine, fine))
        self.refiner = ConvBlock(finest, finest)
        self.head = nn.Conv2d(finest, 4 * outputs, 1)

    @mixed_precision
    def forward(self, planes: Tensor) -> Tensor:
        height, width = planes.shape[-2:]
        stride = 2 ** len(self.encoder)
        planes = F.pad(planes, (0, -width % stride, 0, -height % stride))
        planes = planes.contiguous(memory_format=torch.channels_last)
        skips = []
        for level in self.encoder:
            planes = level(planes)
            skips.append(planes)
        skips.pop()
        for reducer, level in zip(reversed(self.reducers), reversed(self.decoder), strict=True):
            planes = level(F.interpolate(reducer(planes), scale_factor=2).add_(skips.pop()))
        cells = self.head(self.refiner(planes))
        return F.pixel_shuffle(cells.contiguous(), 2)[..., :height, :width]
