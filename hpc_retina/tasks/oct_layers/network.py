"""A small U-Net that says, in each column, where each boundary is or that it is out of view."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.training.devices import channels_last
from hpc_retina.training.precision import mixed_precision

_LATERAL_HALVINGS = 2  # deeper levels look further up and down only: layers are ordered by depth
_RARE = -5.0  # the starting logit of a row, so that all rows together weigh as much as absence


def _layer(inputs: int, outputs: int, stride: tuple[int, int] = (1, 1)) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class BoundaryNet(nn.Module):
    """Works on every second row and every `column_step`-th column, and answers for every row."""

    def __init__(self, boundaries: int, column_step: int, width: int, depth: int) -> None:
        super().__init__()
        self.boundaries = boundaries
        widths = [width * min(level + 1, 4) for level in range(depth + 1)]
        self.strides = [(2, 2 if level < _LATERAL_HALVINGS else 1) for level in range(depth)]
        kernel, padding = (6, 2 * column_step + 1), (2, column_step)
        self.stem = nn.Sequential(
            nn.Conv2d(1, width, kernel, (2, column_step), padding, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            _layer(width, width),
        )
        self.down = nn.ModuleList(
            nn.Sequential(_layer(fine, coarse, stride), _layer(coarse, coarse))
            for (fine, coarse), stride in zip(pairwise(widths), self.strides, strict=True)
        )
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(_layer(fine, fine) for fine in widths[:-1])
        self.rows = nn.Conv2d(width, 2 * boundaries, (3, 1), padding=(1, 0))
        channels_last(self)

    @mixed_precision
    def forward(self, bscans: Tensor) -> Tensor:
        """(B, K, R + 1, M) log-probabilities of each boundary's row, and last of its absence.

        `bscans` are standardised, (B, R, C), and M is C / `column_step`, rounded up.
        """
        height = bscans.shape[1]
        features = self.stem(F.pad(bscans[:, None], (0, 0, 0, height % 2), mode="replicate"))
        levels = [features.contiguous(memory_format=torch.channels_last)]
        for down in self.down:
            levels.append(down(levels[-1]))
        features = levels.pop()
        for level in reversed(range(len(levels))):
            skip = levels[level]
            wide = F.interpolate(self.narrow[level](features), scale_factor=self.strides[level])
            features = self.up[level](skip + wide[:, :, : skip.shape[2], : skip.shape[3]].to(skip))
        pairs = self.rows(features).float().unflatten(1, (self.boundaries, 2))
        logits = pairs.transpose(2, 3).flatten(2, 3)[:, :, :height] + _RARE
        return F.pad(logits, (0, 0, 0, 1)).log_softmax(dim=2)
