"""The generator, discriminator and encoder for fundus photographs.

Vessels hold about a hundredth of a photograph's energy, so a plain network learns outlines and
colours first. These networks are given the field of view and the optic disc's position instead,
from the training set. They generate every eye with its disc on the left and mirror it afterwards.
Fine detail is generated apart from the smooth colour, and is magnified for the losses.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.nn.filters import fine_detail, smooth, stretch
from hpc_retina.tasks.synthesis.model import GenerativeModel
from hpc_retina.training.devices import channels_last
from hpc_retina.training.precision import mixed_precision

LAYOUTS = 64
VIEW_CHANNELS = 6
_SLOPE = 0.2
_COLOUR_SIDE = 16
_CLASS_CODE = 16
_LAYOUT_SCALE = 20
_HEATMAP_SIGMAS, _DISC_JITTER = (0.05, 0.16), 0.015
_DETAIL_SCALE = 0.1
_DETAIL_COLOURS = ((1.0, 1.0, 1.0), (0.04, 0.0, 0.0), (0.0, 0.0, 0.04))
"""Detail has one hue. The other rows let it depart a little: more would only be coloured noise."""


def halvings(size: int) -> list[int]:
    """From `size` down to 4 or 3 px."""
    return [math.ceil(size / 2**level) for level in range(math.ceil(math.log2(size / 4)) + 1)]


def _widths(size: int, width: int) -> list[int]:
    """At each halving: `width` at half the size, doubling up to 8 times that or at most 512."""
    return [min(width * 2 ** min(n, 3), 512) for n in range(len(halvings(size)) - 1)]


class Layout(NamedTuple):
    """What a network is told about each of N images: its class, field of view and optic disc."""

    labels: Tensor
    field: Tensor
    """(N, 1, S, S), of 0 and 1."""
    disc: Tensor
    """(N, 2): down and across from the centre, in image widths."""

    @classmethod
    def of(cls, batch: Mapping[str, Tensor], rows: slice = slice(None)) -> "Layout":
        return cls(batch["labels"][rows], batch["masks"][rows].float(), batch["discs"][rows])

    def disc_heatmaps(self, side: int) -> Tensor:
        """(N, 2, side, side): a narrow and a wide Gaussian around the optic disc."""
        axis = (torch.arange(side, device=self.disc.device) + 0.5) / side - 0.5
        squares = (axis - self.disc[..., None]).square()
        bells = torch.stack([(squares / (-2 * sigma**2)).exp() for sigma in _HEATMAP_SIGMAS], dim=2)
        return bells[:, 0, :, :, None] * bells[:, 1, :, None, :]


def view(images: Tensor, layout: Layout, detail_gain: float) -> Tensor:
    """A discriminator's or encoder's input: colour, magnified detail, disc heatmap and field."""
    field, side = layout.field, images.shape[-1]
    inner = (smooth(field, max(1, side / 64)) > 0.95).float()  # without the rim, which dominates
    detail = detail_gain * fine_detail(images, inner)
    detail = detail * (1 + detail * detail).sqrt().rsqrt()  # compresses the bright disc
    heatmap = 2 * layout.disc_heatmaps(side)[:, :1]
    return torch.cat([(3 * images - 1) * field, detail, heatmap, field], dim=1)


class Residual(nn.Module):
    """A residual block of two convolutions, which starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        nn.init.zeros_(self.second.weight)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(F.leaky_relu(self.first(features), _SLOPE))


class RetinaDecoder(GenerativeModel):
    """The generator of our GAN and the decoder of our VAE.

    The last four numbers of its noise choose a layout, move its disc and mirror the image.
    """

    architecture = "retina-decoder"

    def __init__(
        self, size: int, latent_size: int, width: int, depth: int, normalise: bool, **classes: Any
    ) -> None:
        spec: dict[str, Any] = dict(
            classes, latent_size=latent_size, width=width, depth=depth, normalise=normalise
        )
        super().__init__(size, latent_size + 4, **spec)
        self.sides, widths = halvings(size)[::-1], _widths(size, width)[::-1]
        self.embedding = nn.Embedding(max(1, len(self.classes)), _CLASS_CODE)
        self.seed = nn.Linear(latent_size + _CLASS_CODE + 3, widths[0] * self.sides[0] ** 2)
        self.doublings = nn.ModuleList(
            nn.ConvTranspose2d(wide, narrow, 4, 2, 1) for wide, narrow in pairwise(widths)
        )
        self.marks = nn.ModuleList(nn.Conv2d(2, width, 1, bias=False) for width in widths)
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(width) if normalise else nn.Identity(),
                nn.LeakyReLU(_SLOPE),
                *(Residual(width) for _ in range(depth)),
            )
            for width in widths
        )
        self.colour_stage = sum(side <= _COLOUR_SIDE for side in self.sides[:-1]) - 1
        self.colour = nn.Conv2d(widths[self.colour_stage], 3, 1)
        self.tint = nn.Linear(latent_size + _CLASS_CODE + 3, 3)
        self.detail = nn.Conv2d(widths[-1], 3 * 4, 3, padding=1)
        self.known_fields: Tensor
        self.known_discs: Tensor
        self.detail_colours: Tensor
        self.register_buffer("known_discs", torch.zeros(LAYOUTS, 2))
        self.register_buffer("known_fields", torch.ones(LAYOUTS, 1, size, size, dtype=torch.bool))
        self.register_buffer("detail_colours", _DETAIL_SCALE * torch.tensor(_DETAIL_COLOURS))
        channels_last(self)

    @torch.no_grad()
    def adapt(self, images: Tensor, layout: Layout) -> None:
        """From LAYOUTS training images, take the layouts, the mean colour and the detail's hue."""
        fields = layout.field
        self.known_fields.copy_(fields)
        self.known_discs.copy_(layout.disc)
        mean = (images * fields).sum((0, 2, 3)) / fields.sum()
        self.tint.get_parameter("bias").copy_(2 * mean.logit(0.02))
        planes = images.transpose(0, 1)[:, :, None].expand(-1, -1, 3, -1, -1)
        # Clamped, so that vessels decide and not the few bright discs and rims.
        details = torch.stack([fine_detail(plane, fields).clamp(-0.05, 0.05) for plane in planes])
        hue = (details * details[1]).sum((1, 2, 3, 4)) + 1e-6
        self.detail_colours[0] = _DETAIL_SCALE * (hue / hue[1]).clamp(0, 1.5)

    def paint(self, latent: Tensor, layout: Layout) -> Tensor:
        """The retina over the whole square, before the layout's field of view is applied."""
        cut = 1 - layout.field.amax(3).mean(2)  # of the circle, at the top and bottom
        given = _LAYOUT_SCALE * torch.cat([cut, layout.disc[:, :1], layout.disc[:, 1:] + 0.25], 1)
        code = torch.cat([latent, self.embedding(layout.labels), given], dim=1)
        colour, detail = self._convolve(code, layout)
        colour = stretch((colour + self.tint(code)[..., None, None]) / 2, self.size).sigmoid()
        detail = F.pixel_shuffle(detail.contiguous(), 2)[..., : self.size, : self.size]
        return colour * (self.detail_colours.T @ detail.flatten(2)).view_as(colour).exp()

    @mixed_precision
    def _convolve(self, code: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """Coarse colours, and detail at half the size with four times the channels."""
        features = self.seed(code).unflatten(1, (self.sides[0], self.sides[0], -1)).movedim(3, 1)
        for level, side in enumerate(self.sides[:-1]):
            if level:
                features = self.doublings[level - 1](features)
            if features.shape[-1] > side:  # an odd size
                features = features[..., :side, :side]
            disc_heatmaps = layout.disc_heatmaps(side).contiguous(memory_format=torch.channels_last)
            features = self.stages[level](features + self.marks[level](disc_heatmaps))
            if level == self.colour_stage:
                colour = self.colour(features)
        return colour, self.detail(features)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        chosen = _chosen(noise)
        disc = self.known_discs[chosen] + _DISC_JITTER * noise[:, -3:-1]
        layout = Layout(labels, self.known_fields[chosen].to(noise), disc)
        return _mirrored(self.paint(noise[:, :-4], layout).clamp(0, 1) * layout.field, noise)

    def fields(self, noise: Tensor, pictures: np.ndarray) -> np.ndarray:
        return _mirrored(self.known_fields[_chosen(noise)], noise)[:, 0].cpu().numpy()


def _chosen(noise: Tensor) -> Tensor:
    return (torch.special.ndtr(noise[:, -4].double()) * LAYOUTS).long().clamp_max(LAYOUTS - 1)


def _mirrored(planes: Tensor, noise: Tensor) -> Tensor:
    return torch.where(noise[:, -1].view(-1, 1, 1, 1) > 0, planes.flip(3), planes)


class Trunk(nn.Sequential):
    """The convolutions of the discriminator and the encoder: a `view` to `features` numbers."""

    def __init__(self, size: int, width: int, depth: int) -> None:
        sides, widths = halvings(size), _widths(size, width)
        layers: list[nn.Module] = []
        for side, (narrow, wide) in zip(sides, pairwise([VIEW_CHANNELS, *widths]), strict=False):
            halve = nn.Conv2d(narrow, wide, 4, 2, 1 + side % 2)
            nn.init.kaiming_normal_(halve.weight, _SLOPE)
            layers += [halve, nn.LeakyReLU(_SLOPE), *(Residual(wide) for _ in range(depth))]
        super().__init__(*layers, nn.Flatten())
        self.features = widths[-1] * sides[-1] ** 2
        channels_last(self)

    @mixed_precision
    def forward(self, planes: Tensor) -> Tensor:
        planes = planes.contiguous(memory_format=torch.channels_last)
        for layer in self:
            planes = layer(planes)
        return planes


class Discriminator(nn.Module):
    """A projection discriminator (Miyato and Koyama 2018): each class has its own head."""

    def __init__(self, size: int, width: int, depth: int, classes: int) -> None:
        super().__init__()
        self.trunk = Trunk(size, width, depth)
        self.head = nn.Linear(self.trunk.features, 1 + max(1, classes))

    def forward(self, planes: Tensor, labels: Tensor) -> Tensor:
        scores: Tensor = self.head(self.trunk(planes))
        return scores[:, 0] + scores.gather(1, 1 + labels[:, None])[:, 0]
