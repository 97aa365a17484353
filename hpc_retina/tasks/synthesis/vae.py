"""Training our variational autoencoder (VAE)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpc_retina.nn.schedules import cosine, set_learning_rate
from hpc_retina.tasks.synthesis.config import VaeConfig
from hpc_retina.tasks.synthesis.method import DecoderMethod, Examples
from hpc_retina.tasks.synthesis.model import GenerativeModel
from hpc_retina.tasks.synthesis.networks import Layout, Trunk, view
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import to_pictures, to_unit
from hpc_retina.training.step import Losses, Step

_ROW = 8
_MIN_VARIANCE = math.exp(-12)


def kl_divergence(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) | N(0, I)) in nats, from two (batch, latent) tensors to (batch,)."""
    return (mean**2 + log_variance.exp() - 1 - log_variance).sum(dim=1) / 2


def calibrated_error(errors: Tensor, usual: Tensor) -> Tensor:
    """Gaussian likelihood in nats, at the variance of the `usual` errors (Rybkin et al. 2021).

    Each holds the squared error of three colours and of the detail, and last the field's area.
    Detail has its own variance, which is what makes vessels count.
    """
    variance = usual[:-1] / usual[-1] + _MIN_VARIANCE
    return (errors[:-1] / variance + errors[-1] * variance.log()).sum() / 2


class Autoencoding(ABC):
    """The sample grid of a VAE: samples, reconstructions and interpolations."""

    caption: ClassVar[str] = (
        "Three rows of samples from the prior, with near-copies greyed out; patients' "
        "photographs above their reconstructions; and two interpolations between their codes."
    )
    generated_samples: ClassVar[int] = 3 * _ROW
    examples: Examples
    val: Examples

    @abstractmethod
    def _encode(self, model: Any, images: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The mean and the log variance of each image's code."""

    @abstractmethod
    def _decode(self, model: Any, codes: Tensor, layout: Layout) -> Tensor: ...

    def samples(self, model: GenerativeModel) -> np.ndarray:
        examples = self.val if len(self.val.dataset) else self.examples
        arrays = examples.read(np.arange(_ROW) % len(examples.dataset))
        batch = {name: torch.as_tensor(a, device=model.device) for name, a in arrays.items()}
        images, layout = to_unit(batch["images"]), Layout.of(batch)
        codes = self._encode(model, images, layout)[0]
        steps = torch.linspace(0, 1, _ROW, device=model.device)[:, None]
        rows = [images, self._decode(model, codes, layout)]
        for start in (0, 2):
            between = torch.lerp(codes[start], codes[start + 1], steps)
            disc = torch.lerp(layout.disc[start], layout.disc[start + 1], steps)
            first = Layout(layout.labels[[start] * _ROW], layout.field[[start] * _ROW], disc)
            rows.append(self._decode(model, between, first))
        return np.concatenate([model.sample(range(3 * _ROW)), to_pictures(torch.cat(rows))])


class Vae(Autoencoding, DecoderMethod[VaeConfig]):
    """A `RetinaDecoder` trained as a VAE, with a likelihood whose variance is calibrated."""

    def __init__(self, config: VaeConfig, data: TrainingData) -> None:
        super().__init__(config, data, batch_norm=False)
        trunk = Trunk(data.size, config.width, config.depth)
        self.encoder = nn.Sequential(trunk, nn.Linear(trunk.features, 2 * config.latent_size))

    def make_optimizers(self) -> dict[str, Optimizer]:
        return {"vae": torch.optim.Adam(self.parameters(), betas=(0.9, 0.99), fused=True)}

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        set_learning_rate(self.optimizers["vae"], self.config.lr * cosine(step.progress))
        noise = step.normal(self.config.latent_size)

        @step.once
        def autoencode(rows: slice) -> tuple[Tensor, Tensor]:
            images, layout = to_unit(batch["images"][rows]), Layout.of(batch, rows)
            mean, log_variance = self._encode(self.model, images, layout)
            latent = mean + noise[rows] * (log_variance / 2).exp()
            return self._errors(latent, images, layout), kl_divergence(mean, log_variance).mean()

        mean_errors = step.mean(lambda rows: autoencode(rows)[0])

        def negative_elbo(rows: slice) -> tuple[Tensor, Losses]:
            errors, kl = autoencode(rows)
            error = calibrated_error(errors, mean_errors)
            loss = error + self.config.kl_weight * self.area * kl
            return loss, {"reconstruction": error, "kl": kl}

        return step.update(self.optimizers["vae"], negative_elbo)

    def _errors(self, latent: Tensor, images: Tensor, layout: Layout) -> Tensor:
        """The squared errors for each image, as `calibrated_error` takes them."""
        pair = self.model.paint(latent, layout), images
        decoded, real = (view(x, layout, self.config.detail_gain)[:, :4] for x in pair)
        return torch.cat([(decoded - real).square(), layout.field], dim=1).sum((2, 3)).mean(0)

    def _encode(self, model: Any, images: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.encoder(view(images, layout, self.config.detail_gain)).chunk(2, 1)
        return mean, log_variance.clamp(-12, 4)

    def _decode(self, model: Any, codes: Tensor, layout: Layout) -> Tensor:
        return model.paint(codes, layout) * layout.field
