"""Networks shaped for the fundus, in which vessels are a hundredth of the pixels' energy.

Three things that a plain network spends itself on are taken out of its hands. The outline is one
of the training set's fields of view. Every eye is drawn with its disc on the left, and mirrored at
random afterwards. And detail is drawn, and judged, apart from the smooth colour and magnified.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.methods.devices import channels_last
from hpc_retina.methods.synthesis.model import Synthesiser
from hpc_retina.quality.detail import fine_detail
from hpc_retina.quality.filters import stretch

FIELDS = 64
VIEW_CHANNELS = 5
_SLOPE = 0.2
_COLOUR_SIDE = 16
_CLASS_CODE = 16
_CUT_SCALE = 20
_DETAIL_SCALE = 0.1
_DETAIL_COLOURS = ((1.0, 1.0, 1.0), (0.04, 0.0, 0.0), (0.0, 0.0, 0.04))
"""Detail has one hue. The other rows let it depart a little: more would only be coloured noise."""


def halvings(size: int) -> list[int]:
    """From `size` down to 4 or 3 px."""
    return [math.ceil(size / 2**level) for level in range(math.ceil(math.log2(size / 4)) + 1)]


def _widths(size: int, width: int) -> list[int]:
    """At each halving: `width` at half the size, doubling up to 8 times that or at most 512."""
    return [min(width * 2 ** min(n, 3), 512) for n in range(len(halvings(size)) - 1)]


def view(images: Tensor, field: Tensor, detail_gain: float) -> Tensor:
    """What a discriminator or an encoder sees: colour, magnified detail and the field."""
    detail = detail_gain * fine_detail(images, field)
    detail = detail * (1 + detail * detail).sqrt().rsqrt()  # so that the disc does not dominate
    return torch.cat([(3 * images - 1) * field, detail, field], dim=1)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        nn.init.zeros_(self.second.weight)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(F.leaky_relu(self.first(features), _SLOPE))


class RetinaDecoder(Synthesiser):
    """Of its noise, the last two numbers choose the field and the mirroring."""

    architecture = "retina-decoder"

    def __init__(
        self, size: int, latent_size: int, width: int, depth: int, normalise: bool, **classes: Any
    ) -> None:
        spec = dict(classes, latent_size=latent_size, width=width, depth=depth, normalise=normalise)
        super().__init__(size, latent_size + 2, **spec)
        self.sides, widths = halvings(size)[::-1], _widths(size, width)[::-1]
        self.embedding = nn.Embedding(max(1, len(self.classes)), _CLASS_CODE)
        self.seed = nn.Linear(latent_size + _CLASS_CODE + 2, widths[0] * self.sides[0] ** 2)
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.ConvTranspose2d(wide, narrow, 4, 2, 1) if level else nn.Identity(),
                nn.BatchNorm2d(narrow) if normalise else nn.Identity(),
                nn.LeakyReLU(_SLOPE),
                *(Residual(narrow) for _ in range(depth)),
            )
            for level, (wide, narrow) in enumerate(pairwise([0, *widths]))
        )
        self.colour_stage = sum(side <= _COLOUR_SIDE for side in self.sides[:-1]) - 1
        self.colour = nn.Conv2d(widths[self.colour_stage], 3, 1)
        self.tint = nn.Linear(latent_size + _CLASS_CODE + 2, 3)
        self.detail = nn.Conv2d(widths[-1], 3 * 4, 3, padding=1)
        self.known_fields: Tensor
        self.detail_colours: Tensor
        self.register_buffer("known_fields", torch.ones(FIELDS, 1, size, size, dtype=torch.bool))
        self.register_buffer("detail_colours", _DETAIL_SCALE * torch.tensor(_DETAIL_COLOURS))
        channels_last(self)

    @torch.no_grad()
    def adapt(self, images: Tensor, fields: Tensor) -> None:
        """From FIELDS training images, take the outlines, the mean colour and the detail's hue."""
        self.known_fields.copy_(fields)
        fields = fields.float()
        mean = (images * fields).sum((0, 2, 3)) / fields.sum()
        self.tint.get_parameter("bias").copy_(2 * mean.logit(0.02))
        planes = images.transpose(0, 1)[:, :, None].expand(-1, -1, 3, -1, -1)
        # Clamped, so that vessels decide and not the few bright discs and rims.
        details = torch.stack([fine_detail(plane, fields).clamp(-0.05, 0.05) for plane in planes])
        hue = (details * details[1]).sum((1, 2, 3, 4)) + 1e-6
        self.detail_colours[0] = _DETAIL_SCALE * (hue / hue[1]).clamp(0, 1.5)

    def paint(self, latent: Tensor, labels: Tensor, field: Tensor) -> Tensor:
        """The retina from edge to edge, with its disc on the left, to be seen through `field`."""
        # Told how much of the circle is cut off, it draws a cut's shadow only where there is one.
        cuts = [_CUT_SCALE * (1 - field.to(latent).amax(axis).mean(2)) for axis in (2, 3)]
        code = torch.cat([latent, self.embedding(labels), *cuts], dim=1)
        features = (
            self.seed(code).unflatten(1, (self.sides[0], self.sides[0], -1)).permute(0, 3, 1, 2)
        )
        for level, (stage, side) in enumerate(zip(self.stages, self.sides, strict=False)):
            features = stage(features)
            if features.shape[-1] > side:  # an odd size
                features = features[..., :side, :side]
            if level == self.colour_stage:
                colour = self.colour(features)
        colour = stretch((colour + self.tint(code)[..., None, None]) / 2, self.size).sigmoid()
        detail = F.pixel_shuffle(self.detail(features), 2)[..., : self.size, : self.size]
        return colour * torch.einsum("nkhw,kc->nchw", detail, self.detail_colours).exp()

    def field(self, noise: Tensor) -> Tensor:
        """One of the known fields for each of (N,) standard normal numbers."""
        return self.known_fields[(torch.special.ndtr(noise) * FIELDS).long().clamp_max(FIELDS - 1)]

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        field = self.field(noise[:, -2])
        images = self.paint(noise[:, :-2], labels, field).clamp(0, 1) * field
        return _mirrored(images, noise[:, -1])

    def fields(self, noise: Tensor, pictures: np.ndarray) -> np.ndarray:
        return _mirrored(self.field(noise[:, -2]), noise[:, -1])[:, 0].cpu().numpy()


def _mirrored(planes: Tensor, noise: Tensor) -> Tensor:
    return torch.where(noise.view(-1, 1, 1, 1) > 0, planes.flip(3), planes)


class Trunk(nn.Sequential):
    """From a `view` to a vector of `features` numbers."""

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

    def forward(self, planes: Tensor) -> Tensor:
        features: Tensor = super().forward(planes.contiguous(memory_format=torch.channels_last))
        return features


class Discriminator(nn.Module):
    """Each class adds a projection of its own (Miyato and Koyama 2018)."""

    def __init__(self, size: int, width: int, depth: int, classes: int) -> None:
        super().__init__()
        self.trunk = Trunk(size, width, depth)
        self.head = nn.Linear(self.trunk.features, 1 + max(1, classes))

    def forward(self, planes: Tensor, labels: Tensor) -> Tensor:
        scores: Tensor = self.head(self.trunk(planes))
        return scores[:, 0] + scores.gather(1, 1 + labels[:, None])[:, 0]
