"""The DCGAN and the dense VAE of Kaplan (2017), at any image size: the baselines."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, Optimizer, RMSprop

from hpc_retina.errors import UserError
from hpc_retina.tasks.synthesis.config import GanConfig, VaeConfig
from hpc_retina.tasks.synthesis.method import SynthesisConfigT, SynthesisMethod
from hpc_retina.tasks.synthesis.model import GenerativeModel
from hpc_retina.tasks.synthesis.networks import Layout, halvings
from hpc_retina.tasks.synthesis.vae import Autoencoding, kl_divergence
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import to_unit
from hpc_retina.training.step import Losses, Step

_LATENT_STD = 0.5


def _widths(size: int, width: int) -> list[int]:
    return [width * min(2**level, 16) for level in range(len(halvings(size)))]


class KaplanGenerator(GenerativeModel):
    """The generator of the DCGAN."""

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
    """The discriminator of the DCGAN."""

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
    """The encoder and decoder of the dense VAE."""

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


class KaplanMethod(SynthesisMethod[SynthesisConfigT]):
    """A published baseline: it has no classes and no schedule, and keeps its last model."""

    @classmethod
    def check(cls, config: SynthesisConfigT, data: TrainingData) -> list[str]:
        if config.condition:
            raise UserError("The published networks take no --condition. Use another --preset.")
        return super().check(config, data)

    def score(self, measures: Mapping[str, float]) -> float | None:
        return None


class KaplanGan(KaplanMethod[GanConfig]):
    """Kaplan's DCGAN. Its discriminator takes an all-real step and then an all-fake one."""

    models = (KaplanGenerator,)

    def __init__(self, config: GanConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.model = KaplanGenerator(data.size, config.latent_size, config.width)
        self.discriminator = KaplanDiscriminator(data.size, config.width)

    def make_optimizers(self) -> dict[str, Optimizer]:
        config = self.config
        return {
            "generator": Adam(
                self.model.parameters(), config.generator_lr, (0.5, 0.999), fused=True
            ),
            "discriminator": SGD(
                self.discriminator.parameters(), config.discriminator_lr, 0.9, nesterov=True
            ),
        }

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        latent, real = step.normal(self.config.latent_size), to_unit(batch["images"])
        fake = step.once(lambda rows: self.model(latent[rows], batch["labels"][rows]))

        def update(network: str, images: Callable[[slice], Tensor], as_real: bool) -> Tensor:
            def cross_entropy(rows: slice) -> tuple[Tensor, Losses]:
                log_odds = self.discriminator(images(rows))
                loss = F.softplus(-log_odds if as_real else log_odds).mean()
                return loss, {"loss": loss}

            return step.update(self.optimizers[network], cross_entropy)["loss"]

        on_real = update("discriminator", lambda rows: real[rows], as_real=True)
        on_fake = update("discriminator", lambda rows: fake(rows).detach(), as_real=False)
        generator_loss = update("generator", fake, as_real=True)
        return {"generator_loss": generator_loss, "discriminator_loss": on_real + on_fake}


class KaplanVae(Autoencoding, KaplanMethod[VaeConfig]):
    """Kaplan's dense VAE, with a cross-entropy reconstruction loss."""

    models = (KaplanAutoencoder,)
    model: KaplanAutoencoder

    def __init__(self, config: VaeConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.model = KaplanAutoencoder(data.size, config.latent_size, config.width)

    def make_optimizers(self) -> dict[str, Optimizer]:
        return {"vae": RMSprop(self.parameters(), self.config.lr, 0.9, 1e-7)}

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        noise = step.normal(self.config.latent_size)

        def negative_elbo(rows: slice) -> tuple[Tensor, Losses]:
            images = to_unit(batch["images"][rows])
            mean, log_variance = self._encode(self.model, images, Layout.of(batch, rows))
            logits = self.model.decoder(mean + noise[rows] * (log_variance / 2).exp())
            error = F.binary_cross_entropy_with_logits(logits, images, reduction="sum") / len(
                images
            )
            kl = kl_divergence(mean, log_variance).mean()
            loss = error + self.config.kl_weight * self.area * kl
            return loss, {"reconstruction": error, "kl": kl}

        return step.update(self.optimizers["vae"], negative_elbo)

    def _encode(self, model: Any, images: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        mean, log_variance = model.encoder(images).chunk(2, dim=1)
        return mean, log_variance

    def _decode(self, model: Any, codes: Tensor, layout: Layout) -> Tensor:
        return model(codes, layout.labels)
