"""The dense variational autoencoder of Kaplan (2017)."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from hpc_retina.methods.devices import to_unit
from hpc_retina.methods.protocol import Method, Step, TrainingData
from hpc_retina.methods.synthesis import SAMPLE_COUNT, Synthesiser
from hpc_retina.settings.vae import VaeConfig

_VALIDATION_COUNT, _VALIDATION_BATCH = 2048, 64


def kl_divergence(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) | N(0, I)) in nats, from two (batch, latent) tensors to (batch,)."""
    return (mean**2 + log_variance.exp() - 1 - log_variance).sum(dim=1) / 2


class Autoencoder(Synthesiser):
    architecture = "dense-vae"

    def __init__(self, size: int, latent_size: int, width: int) -> None:
        super().__init__(size, latent_size, width=width)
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

    def forward(self, noise: Tensor) -> Tensor:
        return self.decoder(noise).sigmoid()

    def losses(self, images: Tensor, noise: Tensor) -> dict[str, Tensor]:
        """The negative evidence lower bound and its two terms, in nats per image."""
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        logits = self.decoder(mean + noise * (log_variance / 2).exp())
        errors = F.binary_cross_entropy_with_logits(logits, images, reduction="none")
        reconstruction, kl = errors.sum(dim=(1, 2, 3)), kl_divergence(mean, log_variance)
        return {"loss": reconstruction + kl, "reconstruction": reconstruction, "kl": kl}


class Vae(Method[VaeConfig, Autoencoder]):
    models = (Autoencoder,)
    caption = "Synthetic images, decoded from the same draws of the prior at each validation."

    def __init__(self, config: VaeConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.model = Autoencoder(data.size, config.latent_size, config.width)

    def make_optimizers(self) -> dict[str, Optimizer]:
        rate = self.config.rate
        return {"vae": torch.optim.RMSprop(self.model.parameters(), rate, alpha=0.9, eps=1e-7)}

    def step(self, batch: Mapping[str, Tensor], step: Step) -> dict[str, Tensor]:
        losses = self.model.losses(to_unit(batch["images"]), step.normal(self.config.latent_size))
        step.update(self.optimizers["vae"], losses["loss"].mean())
        return {name: values.mean() for name, values in losses.items()}

    def validate(self, model: Autoencoder) -> dict[str, float]:
        val, rng = self.data.val, np.random.default_rng(0)
        batches = []
        for rows in val.spread(_VALIDATION_COUNT, _VALIDATION_BATCH):
            images = to_unit(val.images(rows), model.device)
            noise = rng.standard_normal((len(images), model.latent_size), np.float32)
            batches.append(model.losses(images, torch.from_numpy(noise).to(model.device)))
        return {name: torch.cat([b[name] for b in batches]).mean().item() for name in batches[0]}

    def score(self, measures: Mapping[str, float]) -> float:
        return measures["loss"]

    def samples(self, model: Autoencoder) -> np.ndarray:
        return model.sample(range(SAMPLE_COUNT))
