"""Training a GAN: ours, with a gradient penalty and differentiable augmentation, or Kaplan's."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from hpc_retina.nn.augmentation import DIFF_AUGMENT_DRAWS, diff_augment
from hpc_retina.nn.schedules import plateau, set_learning_rate
from hpc_retina.tasks.synthesis.config import GanConfig
from hpc_retina.tasks.synthesis.kaplan import KaplanDiscriminator, KaplanGenerator
from hpc_retina.tasks.synthesis.method import SAMPLE_COUNT, SynthesisMethod
from hpc_retina.tasks.synthesis.model import GenerativeModel
from hpc_retina.tasks.synthesis.networks import Discriminator, Layout, RetinaDecoder, view
from hpc_retina.training.devices import frozen, to_unit
from hpc_retina.training.method import TrainingData
from hpc_retina.training.precision import FLOAT32
from hpc_retina.training.step import Losses, Step

Loss = Callable[[Tensor, Tensor], Tensor]

LOSSES: Mapping[str, tuple[Loss, Loss]] = {
    "relativistic": (
        lambda real, fake: F.softplus(fake - real),
        lambda real, fake: F.softplus(real - fake),
    ),
    "logistic": (
        lambda real, fake: F.softplus(-real) + F.softplus(fake),
        lambda real, fake: F.softplus(-fake),
    ),
    "hinge": (lambda real, fake: F.relu(1 - real) + F.relu(1 + fake), lambda real, fake: -fake),
}
"""The discriminator's and the generator's loss, from the (N,) scores of real and fake images."""


class Gan(SynthesisMethod[GanConfig]):
    models = (RetinaDecoder, KaplanGenerator)
    caption = "Synthetic images, from the same noise each time. They are not screened for copies."

    def __init__(self, config: GanConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        size, width = data.size, config.width
        self.discriminator: nn.Module
        if self.baseline:
            self.model = KaplanGenerator(size, config.latent_size, width)
            self.discriminator = KaplanDiscriminator(size, width)
            return
        self.model = RetinaDecoder(
            size, config.latent_size, width, config.depth, True, **self.class_spec
        )
        self.adapt(self.model)
        shape = config.discriminator_width, config.discriminator_depth
        self.discriminator = Discriminator(size, *shape, len(self.model.classes))

    def make_optimizers(self) -> dict[str, Optimizer]:
        config, adam = self.config, torch.optim.Adam
        ours, theirs = self.model.parameters(), self.discriminator.parameters()
        if self.baseline:
            return {
                "generator": adam(ours, config.generator_rate, (0.5, 0.999), fused=True),
                "discriminator": torch.optim.SGD(
                    theirs, config.discriminator_rate, 0.9, nesterov=True
                ),
            }
        return {
            "generator": adam(ours, betas=(config.momentum, 0.99), fused=True),
            "discriminator": adam(theirs, betas=(config.momentum, 0.99), fused=True),
        }

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        if not isinstance(self.model, RetinaDecoder):
            return self._published_step(batch, step)
        config, model, labels = self.config, self.model, batch["labels"]
        decay = plateau(step.progress)
        set_learning_rate(self.optimizers["generator"], config.generator_rate * decay)
        set_learning_rate(self.optimizers["discriminator"], config.discriminator_rate * decay)
        latent, draws = step.normal(config.latent_size), step.uniform(2, DIFF_AUGMENT_DRAWS)
        penalised = bool(config.penalty_weight) and step.number % config.penalty_interval == 0
        judge, fool = LOSSES[config.loss]
        real_scores = latent.new_empty(len(latent))

        def seen(images: Tensor, rows: slice, side: int) -> Tensor:
            # Each fake has a real image's layout, so that the layout gives nothing away.
            planes = view(images, Layout.of(batch, rows), config.detail_gain)
            return diff_augment(planes, config.augment, draws[rows, side])

        @step.once
        def paint(rows: slice) -> tuple[Tensor, Tensor]:
            painted = model.paint(latent[rows], Layout.of(batch, rows))
            overexposure = F.relu(painted - 1).mean()  # where the clamp passes no gradient
            return seen(painted.clamp(0.0, 1.0), rows, 1), overexposure

        def discriminator_loss(rows: slice) -> tuple[Tensor, Losses]:
            real = seen(to_unit(batch["images"][rows]), rows, 0)
            both = torch.cat([real, paint(rows)[0].detach()]).requires_grad_(penalised)
            with FLOAT32.applied() if penalised else nullcontext():
                scores = self.discriminator(both, labels[rows].repeat(2))
            real_scores[rows] = scores.detach()[: len(real)]
            terms = {"discriminator_loss": (loss := judge(*scores.chunk(2)).mean())}
            if penalised:  # R1 + R2, at intervals and so much the stronger
                (slopes,) = torch.autograd.grad(scores.sum(), both, create_graph=True)
                terms["penalty"] = slopes.square().sum((1, 2, 3)).mean()
                weight = config.penalty_weight * config.penalty_interval * self.area
                loss = loss + weight * terms["penalty"]
            return loss, terms

        def generator_loss(rows: slice) -> tuple[Tensor, Losses]:
            fake, overexposure = paint(rows)
            with frozen(self.discriminator):
                loss = fool(real_scores[rows], self.discriminator(fake, labels[rows])).mean()
            return loss + overexposure, {"generator_loss": loss}

        terms = step.update(self.optimizers["discriminator"], discriminator_loss)
        return terms | step.update(self.optimizers["generator"], generator_loss)

    def _published_step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        """The discriminator takes an all-real step and then an all-fake one."""
        latent, real = step.normal(self.config.latent_size), to_unit(batch["images"])
        fake = step.once(lambda rows: self.model(latent[rows], batch["labels"][rows]))

        def update(network: str, images: Callable[[slice], Tensor], as_real: bool) -> Tensor:
            def objective(rows: slice) -> tuple[Tensor, Losses]:
                odds = self.discriminator(images(rows))
                loss = F.softplus(-odds if as_real else odds).mean()
                return loss, {"loss": loss}

            return step.update(self.optimizers[network], objective)["loss"]

        on_real = update("discriminator", lambda rows: real[rows], as_real=True)
        on_fake = update("discriminator", lambda rows: fake(rows).detach(), as_real=False)
        generator_loss = update("generator", fake, as_real=True)
        return {"generator_loss": generator_loss, "discriminator_loss": on_real + on_fake}

    def samples(self, model: GenerativeModel) -> np.ndarray:
        return model.sample(range(SAMPLE_COUNT))
