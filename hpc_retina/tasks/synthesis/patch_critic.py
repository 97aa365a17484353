"""The head of a discriminator that scores each place of an image, or of its features."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

_SLOPE = 0.2


class UnitConvolution(nn.Conv2d):
    """A convolution whose filters have unit length. That keeps a discriminator smooth, as spectral
    normalisation does, without a state that would depend on the micro-batches."""

    def forward(self, planes: Tensor) -> Tensor:
        lengths = self.weight.square().sum((1, 2, 3), keepdim=True)
        return self._conv_forward(planes, self.weight * lengths.rsqrt(), self.bias)


class PatchCritic(nn.Module):
    """Scores each place of some feature planes, given a code of the image (a projection head)."""

    def __init__(self, inputs: int, width: int, halvings: int, code_size: int) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(halvings + 1)]
        layers = [UnitConvolution(inputs, width, 3 if halvings else 1)]
        layers += [UnitConvolution(*pair, 4, 2, 1) for pair in pairwise(widths)]
        self.layers = nn.ModuleList(
            [*layers, UnitConvolution(widths[-1], widths[-1], 3, padding=1)]
        )
        self.projection = nn.Linear(code_size, widths[-1])
        self.scale = widths[-1] ** -0.5

    def forward(self, planes: Tensor, code: Tensor) -> Tensor:
        for layer in self.layers:
            planes = F.leaky_relu_(layer(planes), _SLOPE)
        weights = self.projection(code)[..., None, None]
        return 4 * self.scale * (planes * weights).sum(1).flatten(1)
