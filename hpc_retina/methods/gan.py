"""The DCGAN of Kaplan (2017), at any image size."""

import math
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from hpc_retina.methods.devices import to_unit
from hpc_retina.methods.protocol import Method, Step, TrainingData
from hpc_retina.methods.synthesis import SAMPLE_COUNT, Synthesiser
from hpc_retina.quality.thumbnails import energy_distance, thumbnails, variety
from hpc_retina.settings.gan import GanConfig

_FAKE, _REAL = 0, 1
_VALIDATION_COUNT = 256


def _sides(size: int) -> list[int]:
    """Halvings of `size` down to 4 or 3 px, finest first."""
    return [math.ceil(size / 2**level) for level in range(math.ceil(math.log2(size / 4)) + 1)]


def _widths(size: int, width: int) -> list[int]:
    return [width * min(2**level, 16) for level in range(len(_sides(size)))]


class Generator(Synthesiser):
    architecture = "dcgan"

    def __init__(self, size: int, latent_size: int, latent_std: float, width: int) -> None:
        super().__init__(size, latent_size, latent_std=latent_std, width=width)
        self.latent_std = latent_std
        sides, widths = _sides(size)[::-1], _widths(size, width)[::-1]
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

    def forward(self, noise: Tensor) -> Tensor:
        return (self.layers(noise * self.latent_std) + 1) / 2


class Discriminator(nn.Module):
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
        head = nn.Linear(widths[-1] * _sides(size)[-1] ** 2, 2)
        self.layers = nn.Sequential(*layers, nn.Flatten(), head)

    def forward(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) in [0, 1] to the (N, 2) logits of fake and real."""
        return self.layers(images * 2 - 1)


class Gan(Method[GanConfig, Generator]):
    models = (Generator,)
    caption = "Synthetic images, drawn from the same noise at each validation."

    def __init__(self, config: GanConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.model = Generator(data.size, config.latent_size, config.latent_std, config.width)
        self.discriminator = Discriminator(data.size, config.width)

    def make_optimizers(self) -> dict[str, Optimizer]:
        config = self.config
        return {
            "generator": torch.optim.Adam(
                self.model.parameters(), config.generator_rate, betas=(0.5, 0.999)
            ),
            "discriminator": torch.optim.SGD(
                self.discriminator.parameters(), config.discriminator_rate, 0.9, nesterov=True
            ),
        }

    def step(self, batch: Mapping[str, Tensor], step: Step) -> dict[str, Tensor]:
        fake = self.model(step.normal(self.config.latent_size))
        # As published, the discriminator takes an all-real step and then an all-fake one.
        on_real = self._loss(to_unit(batch["images"]), _REAL)
        step.update(self.optimizers["discriminator"], on_real)
        on_fake = self._loss(fake.detach(), _FAKE)
        step.update(self.optimizers["discriminator"], on_fake)
        fooling = self._loss(fake, _REAL)
        step.update(self.optimizers["generator"], fooling)
        return {"generator_loss": fooling, "discriminator_loss": (on_real + on_fake) / 2}

    def _loss(self, images: Tensor, label: int) -> Tensor:
        return -F.log_softmax(self.discriminator(images), dim=1)[:, label].mean()

    def validate(self, model: Generator) -> dict[str, float]:
        val = self.data.val
        batches = val.spread(_VALIDATION_COUNT, SAMPLE_COUNT)
        real = np.concatenate(
            [thumbnails(val.images(batch).transpose(0, 2, 3, 1)) for batch in batches]
        )
        fake = np.concatenate([thumbnails(model.sample(batch.tolist())) for batch in batches])
        return {"thumbnail_distance": energy_distance(fake, real), "variety": variety(fake, real)}

    def samples(self, model: Generator) -> np.ndarray:
        return model.sample(range(SAMPLE_COUNT))
