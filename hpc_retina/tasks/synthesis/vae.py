"""Training a variational autoencoder: ours, with a calibrated decoder, or Kaplan's."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from hpc_retina.nn.schedules import cosine, set_learning_rate
from hpc_retina.tasks.synthesis.config import VaeConfig
from hpc_retina.tasks.synthesis.kaplan import KaplanAutoencoder
from hpc_retina.tasks.synthesis.method import SynthesisMethod
from hpc_retina.tasks.synthesis.model import GenerativeModel
from hpc_retina.tasks.synthesis.networks import Layout, RetinaDecoder, Trunk, view
from hpc_retina.training.devices import to_pictures, to_unit
from hpc_retina.training.method import TrainingData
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


class Vae(SynthesisMethod[VaeConfig]):
    models = (RetinaDecoder, KaplanAutoencoder)
    caption = (
        "Three rows of samples from the prior, which are not screened for copies; patients' "
        "photographs above their reconstructions; and two interpolations between their codes."
    )

    def __init__(self, config: VaeConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        size, latent_size, width = data.size, config.latent_size, config.width
        if self.baseline:
            self.model = KaplanAutoencoder(size, latent_size, width)
            return
        self.model = RetinaDecoder(size, latent_size, width, config.depth, False, **self.class_spec)
        self.adapt(self.model)
        trunk = Trunk(size, width, config.depth)
        self.encoder = nn.Sequential(trunk, nn.Linear(trunk.features, 2 * latent_size))

    def make_optimizers(self) -> dict[str, Optimizer]:
        if self.baseline:
            return {"vae": torch.optim.RMSprop(self.parameters(), self.config.rate, 0.9, 1e-7)}
        return {"vae": torch.optim.Adam(self.parameters(), betas=(0.9, 0.99), fused=True)}

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        model, noise = self.model, step.normal(self.config.latent_size)

        @step.once
        def autoencode(rows: slice) -> tuple[Tensor, Tensor]:
            images, layout = to_unit(batch["images"][rows]), Layout.of(batch, rows)
            mean, log_variance = self._encode(model, images, layout)
            latent = mean + noise[rows] * (log_variance / 2).exp()
            return self._errors(latent, images, layout), kl_divergence(mean, log_variance).mean()

        usual = None
        if not self.baseline:
            set_learning_rate(self.optimizers["vae"], self.config.rate * cosine(step.progress))
            usual = step.mean(lambda rows: autoencode(rows)[0])

        def objective(rows: slice) -> tuple[Tensor, Losses]:
            errors, kl = autoencode(rows)
            error = errors if usual is None else calibrated_error(errors, usual)
            loss = error + self.config.kl_weight * self.area * kl
            return loss, {"reconstruction": error, "kl": kl}

        return step.update(self.optimizers["vae"], objective)

    def _encode(self, model: GenerativeModel, images: Tensor, layout: Layout) -> tuple[Tensor, ...]:
        if isinstance(model, KaplanAutoencoder):
            return tuple(model.encoder(images).chunk(2, dim=1))
        mean, log_variance = self.encoder(view(images, layout, self.config.detail_gain)).chunk(2, 1)
        return mean, log_variance.clamp(-12, 4)

    def _errors(self, latent: Tensor, images: Tensor, layout: Layout) -> Tensor:
        """Per image: Kaplan's cross-entropy, or what `calibrated_error` takes."""
        if isinstance(self.model, KaplanAutoencoder):
            logits = self.model.decoder(latent)
            return F.binary_cross_entropy_with_logits(logits, images, reduction="sum") / len(images)
        assert isinstance(self.model, RetinaDecoder)
        pair = self.model.paint(latent, layout), images
        ours, theirs = (view(x, layout, self.config.detail_gain)[:, :4] for x in pair)
        return torch.cat([(ours - theirs).square(), layout.field], dim=1).sum((2, 3)).mean(0)

    def samples(self, model: GenerativeModel) -> np.ndarray:
        examples = self.val if len(self.val.pool) else self.examples
        arrays = examples.read(np.arange(_ROW) % len(examples.pool))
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

    def _decode(self, model: GenerativeModel, codes: Tensor, layout: Layout) -> Tensor:
        if isinstance(model, RetinaDecoder):
            return model.paint(codes, layout) * layout.field
        return model.forward(codes, layout.labels)
