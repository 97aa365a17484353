"""The network that judges a photograph's light: a small U-Net with a summary of the whole view."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.training.precision import mixed_precision

_SUMMARY_WIDTH = 128


class Convolution(nn.Module):
    """A convolution whose filters are the rows of a matrix, as `Muon` needs."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride
        fan_in = kernel * kernel * inputs
        self.weight = nn.Parameter(torch.randn(outputs, fan_in) * fan_in**-0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, planes: Tensor) -> Tensor:
        weight = self.weight.unflatten(1, (self.kernel, self.kernel, -1)).permute(0, 3, 1, 2)
        return F.conv2d(planes, weight, self.bias, self.stride, (self.kernel - 1) // 2)


class Block(nn.Sequential):
    """Two convolutions, added to their input."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.SiLU(), Convolution(width, width), nn.SiLU(), Convolution(width, width))

    def forward(self, planes: Tensor) -> Tensor:
        return torch.add(planes, super().forward(planes), alpha=0.5)


class LightNetwork(nn.Module):
    """From (N, inputs, S, S) to (N, outputs, S/2, S/2) maps, which start at zero.

    Exposure and haze belong to the whole photograph. So the means of all levels form a summary,
    which modulates the decoder (FiLM), adds to the maps, and can turn them off for a good image.
    """

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], depth: int) -> None:
        super().__init__()

        def blocks(width: int) -> nn.Module:
            return nn.Sequential(*(Block(width) for _ in range(depth)))

        self.stem = Convolution(inputs, widths[0], 4, stride=2)
        self.encoder = nn.ModuleList(blocks(width) for width in widths)
        self.down = nn.ModuleList(Convolution(a, b, 2, stride=2) for a, b in pairwise(widths))
        self.up = nn.ModuleList(Convolution(b, a, 1) for a, b in pairwise(widths))
        self.decoder = nn.ModuleList(blocks(width) for width in widths[:-1])
        self.summarise = nn.Sequential(
            nn.Linear(inputs + sum(widths), _SUMMARY_WIDTH),
            nn.SiLU(),
            nn.Linear(_SUMMARY_WIDTH, _SUMMARY_WIDTH),
            nn.SiLU(),
        )
        self.film = nn.ModuleList(nn.Linear(_SUMMARY_WIDTH, 2 * width) for width in widths)
        self.local_head = zero_head(widths[0], outputs)
        self.global_head = zero_head(_SUMMARY_WIDTH, 1 + outputs)

    def forward(self, view: Tensor) -> Tensor:
        planes, summary = self._features(view)
        gate, constant = self.global_head(summary[..., None]).unsqueeze(-1).tensor_split([1], dim=1)
        local = self.local_head(planes.flatten(2)).unflatten(2, planes.shape[2:])
        maps: Tensor = (local / 2 + constant) * (2 * gate).sigmoid()
        return maps

    @mixed_precision
    def _features(self, view: Tensor) -> tuple[Tensor, Tensor]:
        view = view.contiguous(memory_format=torch.channels_last)
        levels = [self.encoder[0](self.stem(view))]
        for level, down in enumerate(self.down, start=1):
            levels.append(self.encoder[level](down(levels[-1])))
        means = [view.mean((2, 3)), *(F.silu(level).mean((2, 3)) for level in levels)]
        summary = self.summarise(torch.cat(means, dim=1))

        def modulate(planes: Tensor, level: int) -> Tensor:
            scale, shift = self.film[level](summary)[..., None, None].chunk(2, dim=1)
            return torch.addcmul(shift, planes, 1 + scale)

        planes = modulate(levels.pop(), len(levels))
        for level, skip in reversed(list(enumerate(levels))):
            planes = F.interpolate(self.up[level](planes), skip.shape[-2:], mode="bilinear")
            planes = self.decoder[level](modulate(skip + planes.to(skip.dtype), level))
        return planes, summary


def zero_head(inputs: int, outputs: int) -> nn.Conv1d:
    """An output layer that starts at zero. Its weight is no matrix, so Muon leaves it to Adam."""
    head = nn.Conv1d(inputs, outputs, 1)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head
