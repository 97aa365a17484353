"""The DCGAN and the dense VAE of Kaplan (2017), at any image size: the baselines."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from hpc_retina.tasks.synthesis.model import GenerativeModel
from hpc_retina.tasks.synthesis.networks import halvings

_LATENT_STD = 0.5


def _widths(size: int, width: int) -> list[int]:
    return [width * min(2**level, 16) for level in range(len(halvings(size)))]


class KaplanGenerator(GenerativeModel):
    architecture = "kaplan-dcgan"

    def __init__(self, size: int, latent_size: int, width: int, **classes: Any) -> None:
        super().__init__(size, latent_size, latent_size=latent_size, width=width, **classes)
        sides, widths = halvings(size)[::-1], _widths(size, width)[::-1]
        layers: list[nn.Module] = [
            nn.Linear(latent_size, widths[0] * sides[0] ** 2),
            nn.Unflatten(1, (widths[0], sides[0], sides[0])),
            nn.BatchNorm2d(widths[0]),
            nn.ReLU(),
        ]
        for side, (wide, narrow) in zip(sides[1:], pairwise(widths), strict=True):
            layers += [
                nn.Upsample(side),
                nn.Conv2d(wide, narrow, 3, padding=1),
                nn.BatchNorm2d(narrow),
                nn.ReLU(),
                nn.Conv2d(narrow, narrow, 3, padding=1),
                nn.ReLU(),
            ]
        self.layers = nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1), nn.Tanh())

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        return (self.layers(noise * _LATENT_STD) + 1) / 2


class KaplanDiscriminator(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        widths = _widths(size, width)[:-1]
        layers: list[nn.Module] = []
        for narrow, wide in pairwise([3, *widths]):
            layers += [
                nn.Conv2d(narrow, wide, 3, stride=2, padding=1),
                nn.BatchNorm2d(wide),
                nn.LeakyReLU(0.2),
            ]
        head = nn.Linear(widths[-1] * halvings(size)[-1] ** 2, 2)
        self.layers = nn.Sequential(*layers, nn.Flatten(), head)

    def forward(self, images: Tensor) -> Tensor:
        """The (N,) log odds of real, which is all that a two-way softmax depends on."""
        logits: Tensor = self.layers(images * 2 - 1)
        return logits[:, 1] - logits[:, 0]


class KaplanAutoencoder(GenerativeModel):
    architecture = "kaplan-vae"

    def __init__(self, size: int, latent_size: int, width: int, **classes: Any) -> None:
        super().__init__(size, latent_size, latent_size=latent_size, width=width, **classes)
        pixels = 3 * size * size
        self.encoder = nn.Sequential(
            nn.Flatten(), nn.Linear(pixels, width), nn.ReLU(), nn.Linear(width, 2 * latent_size)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent_size, width),
            nn.ReLU(),
            nn.Linear(width, pixels),
            nn.Unflatten(1, (3, size, size)),
        )

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        return self.decoder(noise).sigmoid()
