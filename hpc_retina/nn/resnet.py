"""The first two stages of ResNet-18 (He et al. 2016), frozen, as features for a discriminator."""

from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights

from hpc_retina.errors import UserError
from hpc_retina.store.pretrained import WEIGHTS
from hpc_retina.training.devices import channels_last, freeze
from hpc_retina.training.precision import mixed_precision

CHANNELS = (64, 128)
"""Of the two stages, at a quarter and an eighth of the image's side."""


class ResnetFeatures(nn.Module):
    """Read from a folder of published weights, with each BatchNorm folded into its convolution."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        try:
            weights = safetensors.torch.load_file(folder / WEIGHTS)
            self.stem = _folded(weights, "conv1", "bn1", 2)
            self.shortcut = _folded(weights, "layer2.0.downsample.0", "layer2.0.downsample.1", 2)
            self.convolutions = nn.ModuleList(
                _folded(
                    weights,
                    f"{block}.conv{n}",
                    f"{block}.bn{n}",
                    1 + ((block, n) == ("layer2.0", 1)),
                )
                for block in ("layer1.0", "layer1.1", "layer2.0", "layer2.1")
                for n in (1, 2)
            )
            is_resnet18 = "layer1.0.conv3.weight" not in weights
        except (safetensors.SafetensorError, KeyError):
            is_resnet18 = False
        if not is_resnet18:
            raise UserError(f"{folder} does not hold ResNet-18's weights, as timm publishes them.")
        channels_last(self)
        freeze(self)

    @mixed_precision
    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Each stage's features of (N, 3, H, W) planes with a spread of about 1."""
        planes = self.stem(images.contiguous(memory_format=torch.channels_last))
        planes, outputs = F.max_pool2d(planes, 3, 2, 1).relu(), []
        for block in range(4):
            first, second = self.convolutions[2 * block], self.convolutions[2 * block + 1]
            skipped = self.shortcut(planes) if block == 2 else planes
            outputs.append(planes := (second(first(planes).relu_()) + skipped).relu_())
        return outputs[1], outputs[3]


def _folded(weights: dict[str, Tensor], name: str, norm: str, stride: int) -> nn.Conv2d:
    filters = weights[f"{name}.weight"]
    mean, variance, gain, shift = (
        weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
    )
    outputs, inputs, side, _ = filters.shape
    layer = nn.Conv2d(inputs, outputs, side, stride, side // 2)
    layer.weight, layer.bias = fuse_conv_bn_weights(
        filters, None, mean, variance, 1e-5, gain, shift
    )
    return layer
