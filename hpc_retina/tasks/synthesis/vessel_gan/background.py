"""A conditional VAE of an eye's coarse maps: its background, and the density of its vessels."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.nn.filters import smooth
from hpc_retina.tasks.synthesis.vessel_gan.anatomy import MAP_SIDE, TRAITS, field_depth, trait
from hpc_retina.tasks.synthesis.vessel_gan.drawing import LANDMARKS, Window, landmarks
from hpc_retina.training.devices import channels_last
from hpc_retina.training.precision import mixed_precision

_MAPS, _CODE_SIDE = 4, MAP_SIDE // 8
_PLACES = Window.whole(MAP_SIDE).places()
_SCALE = 0.25
"""About how much the maps vary around an eye's mean."""
_DETAIL_WEIGHT = 3
"""Detail such as the macula counts this much more than the overall shading."""


def map_layout(traits: np.ndarray) -> np.ndarray:
    """What the traits say about the maps: their means, the field of view, and the landmarks."""
    names = "log_red", "log_green_to_red", "log_blue_to_green"
    colour = np.cumsum([trait(traits, name) for name in names])
    means = np.append(colour, 0.3)[:, None, None] * np.ones(_PLACES.shape)
    field = field_depth(traits, _PLACES) > -0.5 / MAP_SIDE
    return np.concatenate([means, field[None], landmarks(traits, _PLACES)], dtype=np.float32)


class BackgroundVae(nn.Module):
    """Its inputs are a code of the traits, and a `map_layout`."""

    def __init__(self, latent_size: int, width: int) -> None:
        super().__init__()
        self.latent_size = latent_size
        given, widths = 1 + LANDMARKS, [3 * width, 2 * width, width, width // 2]
        self.encoder = nn.Sequential(
            *(nn.Conv2d(_MAPS + given, width, 4, 2, 1), nn.SiLU()),
            *(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.SiLU()),
            *(nn.Conv2d(2 * width, 3 * width, 4, 2, 1), nn.SiLU()),
            nn.Flatten(),
        )
        self.posterior = nn.Linear(widths[0] * _CODE_SIDE**2 + len(TRAITS), 2 * latent_size)
        self.seed = nn.Linear(latent_size + len(TRAITS), widths[0] * _CODE_SIDE**2)
        self.stages = nn.ModuleList(
            nn.Conv2d(wide + given, narrow, 3, padding=1) for wide, narrow in pairwise(widths)
        )
        self.styles = nn.ModuleList(
            nn.Linear(latent_size + len(TRAITS), 2 * narrow) for narrow in widths[1:]
        )
        self.head = nn.Conv2d(widths[-1], _MAPS, 1)
        channels_last(self)

    @mixed_precision
    def _encode(self, code: Tensor, layout: Tensor, maps: Tensor) -> Tensor:
        detail = (maps - layout[:, :_MAPS]) / _SCALE * layout[:, _MAPS, None]
        planes = torch.cat([2 * detail, layout[:, _MAPS:]], 1)
        features = self.encoder(planes.contiguous(memory_format=torch.channels_last))
        return self.posterior.forward(torch.cat([features, code], 1))

    @mixed_precision
    def _decode(self, code: Tensor, layout: Tensor, latent: Tensor) -> Tensor:
        style = torch.cat([latent, code], 1)
        planes = self.seed(style).unflatten(1, (_CODE_SIDE, _CODE_SIDE, -1)).movedim(3, 1)
        for stage, modulation in zip(self.stages, self.styles, strict=True):
            planes = F.interpolate(planes, scale_factor=2, mode="bilinear")
            given = F.adaptive_avg_pool2d(layout[:, _MAPS:], planes.shape[-1]).to(planes.dtype)
            planes = torch.cat([planes, given], 1).contiguous(memory_format=torch.channels_last)
            gain, shift = modulation(style)[..., None, None].chunk(2, 1)
            planes = F.silu(stage(planes) * (1 + 0.3 * gain) + shift)
        return self.head.forward(planes)

    def decode(self, code: Tensor, layout: Tensor, latent: Tensor) -> Tensor:
        """(N, 4, MAP_SIDE, MAP_SIDE) maps from a standard normal (N, latent_size)."""
        return layout[:, :_MAPS] + _SCALE * self._decode(code, layout, latent)

    def forward(
        self, code: Tensor, layout: Tensor, maps: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The reconstruction of `maps`, and each eye's squared error and KL divergence."""
        mean, log_deviation = self._encode(code, layout, maps).chunk(2, 1)
        log_deviation = log_deviation.clamp(-6, 2) - 1
        rebuilt = self.decode(code, layout, mean + log_deviation.exp() * noise)
        error = (rebuilt - maps) * (0.1 + 0.9 * layout[:, _MAPS, None])
        detail = _DETAIL_WEIGHT * (error - smooth(error, 1.5))
        divergence = (mean.square() + (2 * log_deviation).exp() - 1) / 2 - log_deviation
        return rebuilt, (error.square() + detail.square()).sum((1, 2, 3)), divergence.sum(1)
