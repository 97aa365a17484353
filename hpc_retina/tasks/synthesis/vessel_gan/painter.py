"""The conditional GAN that paints a `Drawing`: its generator, and its discriminator.

The painter predicts the photograph's detail: its log colour less the coarse background. Both
networks are convolutional, so they train on patches and cost the same at any size of image.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.tasks.synthesis.patch_critic import PatchCritic
from hpc_retina.tasks.synthesis.vessel_gan.anatomy import DARK_LEVEL, TRAITS
from hpc_retina.tasks.synthesis.vessel_gan.drawing import LANDMARKS, SHARP_PLANES
from hpc_retina.training.devices import channels_last
from hpc_retina.training.precision import mixed_precision

STRIDE = 16
"""The side of what is painted is a multiple of this."""
NOISE_PLANES = 9
"""At half the size. The first _FINE_PLANES go to the finest level, and the rest to the others."""
_FINE_PLANES = 5
_MOTTLING_STRENGTH = 0.05, 0.4
"""Log-normal, for each eye. Averaged weights paint less mottling than real eyes have."""
_SLOPE = 0.2
_GAIN, _KNEE = 16, 2
"""Detail is magnified for the faint vessels, and compressed above the knee for the bright disc."""
_STYLE = 64
_GIVEN = 4 * SHARP_PLANES + 3 + LANDMARKS


def smooth_planes(maps: Tensor, enlarging: Tensor, landmarks: Tensor) -> tuple[Tensor, Tensor]:
    """The background in a `Drawing`'s window; and at half the size, that with the landmarks."""
    background = enlarging[:, None, 0] @ maps[:, :3] @ enlarging[:, None, 1].mT
    return background, torch.cat([1.5 * background[..., ::2, ::2] + 1.5, landmarks], 1)


def sampling_noise(rng: np.random.Generator, side: int, has_lesions: bool) -> np.ndarray:
    """The noise with which a trained painter paints `side` px of one eye.

    Strong mottling could pass for lesions that are in no mask, so a model of lesions gets none.
    """
    noise = rng.standard_normal((NOISE_PLANES, side // 2, side // 2), np.float32)
    strength = rng.lognormal(*_MOTTLING_STRENGTH)
    noise[_FINE_PLANES:] *= min(1, strength) if has_lesions else strength
    return noise


def detail_of(images: Tensor, background: Tensor) -> Tensor:
    """What the painter should paint, for uint8 (N, 3, H, W) `images`."""
    log_colours = ((images.float() + DARK_LEVEL) / 255).log()
    return _KNEE * torch.asinh((log_colours - background) * (_GAIN / _KNEE))


def with_background(detail: Tensor, background: Tensor) -> Tensor:
    """The inverse of `detail_of`, as colours from about 0 to 1."""
    return (background + torch.sinh(detail / _KNEE) * (_KNEE / _GAIN)).exp() - DARK_LEVEL / 255


def _cells(*planes: Tensor) -> Tensor:
    return torch.cat(planes, 1).contiguous(memory_format=torch.channels_last)


class StyledConvolution(nn.Module):
    """A convolution whose channels the eye's traits scale and shift, and a leaky ReLU."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, 2 + stride, stride, 1, bias=False)
        self.modulation = nn.Linear(_STYLE, 2 * outputs)
        nn.init.kaiming_normal_(self.convolution.weight, 0.6)
        nn.init.zeros_(self.modulation.weight)

    def forward(self, planes: Tensor, style: Tensor) -> Tensor:
        gain, shift = self.modulation(style)[..., None, None].chunk(2, 1)
        # Unbounded gains multiply from layer to layer, and can make training diverge.
        styled = torch.addcmul(shift, self.convolution(planes), 1 + 0.7 * gain.tanh())
        return F.leaky_relu_(styled, _SLOPE)


class Painter(nn.Module):
    """A U-Net of four levels, of which the finest has cells of 2 by 2 px. Each gets noise."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 3 * width, 4 * width]
        self.style = nn.Sequential(nn.Linear(len(TRAITS), _STYLE), nn.SiLU())
        self.entry = StyledConvolution(_GIVEN + 1, width)
        self.halvings = nn.ModuleList(StyledConvolution(*pair, 2) for pair in pairwise(widths))
        self.noises = nn.ModuleList(nn.Conv2d(4, level, 1, bias=False) for level in widths)
        self.reducers = nn.ModuleList(
            nn.Conv2d(wide, narrow, 1) for narrow, wide in pairwise(widths)
        )
        self.levels = nn.ModuleList(
            nn.ModuleList(StyledConvolution(level, level) for _ in range(depth)) for level in widths
        )
        self.head = nn.Conv2d(width, 3 * 4, 3, padding=1)
        self.shortcut = nn.Conv2d(_GIVEN + 1, 3 * 4, 1)
        channels_last(self)

    @mixed_precision
    def forward(self, sharp: Tensor, smooth: Tensor, code: Tensor, noise: Tensor) -> Tensor:
        """The (N, 3, H, W) detail, from a `Drawing`'s planes and the code of the eye's traits."""
        style = self.style(code)
        given = _cells(F.pixel_unshuffle(sharp, 2), smooth, noise[:, :1])
        # Each level takes values that no coarser one does.
        coarse = [noise[:, _FINE_PLANES:, step // 2 :: step, ::step] for step in (2, 4, 8)]
        noises = [noise[:, 1:_FINE_PLANES], *coarse]
        skips = [self.entry(given, style)]
        for halving in self.halvings:
            skips.append(halving(skips[-1], style))
        planes = skips[-1]
        for level in reversed(range(len(skips))):
            if level < len(self.reducers):
                planes = F.interpolate(self.reducers[level](planes), scale_factor=2) + skips[level]
            planes = planes + self.noises[level](_cells(noises[level]))
            for convolution in self.levels[level].children():
                planes = convolution(planes, style)
        return F.pixel_shuffle((self.head(planes) + self.shortcut(given)).contiguous(), 2)


class PatchDiscriminator(nn.Module):
    """One head reads the detail beside the drawing. The others read a frozen network's features."""

    def __init__(self, width: int, feature_channels: tuple[int, ...]) -> None:
        super().__init__()
        self.pixel_head = PatchCritic(3 * 4 + _GIVEN + 1, width, 2, len(TRAITS))
        self.feature_heads = nn.ModuleList(
            PatchCritic(count, 2 * width, 0, len(TRAITS)) for count in feature_channels
        )
        channels_last(self)

    @mixed_precision
    def forward(
        self, detail: Tensor, sharp: Tensor, smooth: Tensor, code: Tensor, *features: Tensor
    ) -> tuple[Tensor, ...]:
        """Each head's (N, places) scores. Higher is more real."""
        fine = F.pixel_unshuffle(torch.cat([detail, sharp], 1), 2)
        scores = self.pixel_head(_cells(fine, smooth, torch.ones_like(smooth[:, :1])), code)
        pairs = zip(self.feature_heads, features, strict=True)
        return scores, *(head(planes, code) for head, planes in pairs)
