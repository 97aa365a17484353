"""Training a GAN: ours, with a gradient penalty and differentiable augmentation, or Kaplan's."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from hpc_retina.methods.augmentation import disturb
from hpc_retina.methods.devices import to_unit
from hpc_retina.methods.protocol import Step, TrainingData
from hpc_retina.methods.schedules import plateau, set_rate
from hpc_retina.methods.synthesis.base import SAMPLE_COUNT, Synthesis
from hpc_retina.methods.synthesis.kaplan import KaplanDiscriminator, KaplanGenerator
from hpc_retina.methods.synthesis.model import Synthesiser
from hpc_retina.methods.synthesis.networks import Discriminator, Layout, RetinaDecoder, view
from hpc_retina.settings.gan import GanConfig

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


class Gan(Synthesis[GanConfig]):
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
                "generator": adam(ours, config.generator_rate, (0.5, 0.999)),
                "discriminator": torch.optim.SGD(
                    theirs, config.discriminator_rate, 0.9, nesterov=True
                ),
            }
        return {
            "generator": adam(ours, betas=(config.momentum, 0.99), fused=True),
            "discriminator": adam(theirs, betas=(config.momentum, 0.99), fused=True),
        }

    def step(self, batch: Mapping[str, Tensor], step: Step) -> dict[str, Tensor]:
        if not isinstance(self.model, RetinaDecoder):
            return self._published_step(batch, step)
        config, labels, layout = self.config, batch["labels"], Layout.of(batch)
        decay = plateau(step.progress)
        set_rate(self.optimizers["generator"], config.generator_rate * decay)
        set_rate(self.optimizers["discriminator"], config.discriminator_rate * decay)
        painted = self.model.paint(step.normal(config.latent_size), layout)
        # Each fake has a real image's layout, so that the layout gives nothing away.
        real, fake = (
            disturb(view(images, layout, config.detail_gain), config.augment, step)
            for images in (to_unit(batch["images"]), painted.clamp(0.0, 1.0))
        )
        penalised = bool(config.penalty_weight) and step.number % config.penalty_interval == 0
        both = torch.cat([real, fake.detach()]).requires_grad_(penalised)
        scores = self.discriminator(both, labels.repeat(2))
        judging, fooling = LOSSES[config.loss]
        losses = {"discriminator_loss": judging(*scores.chunk(2)).mean()}
        loss = losses["discriminator_loss"]
        if penalised:  # R1 + R2, at intervals and so much the stronger
            (slopes,) = torch.autograd.grad(scores.sum(), both, create_graph=True)
            losses["penalty"] = slopes.square().sum((1, 2, 3)).mean()
            weight = config.penalty_weight * config.penalty_interval * self.area
            loss = loss + weight * losses["penalty"]
        step.update(self.optimizers["discriminator"], loss)

        real_scores = scores.detach()[: len(real)]
        losses["generator_loss"] = fooling(real_scores, self.discriminator(fake, labels)).mean()
        overexposure = F.relu(painted - 1).mean()  # where the clamp passes no gradient
        step.update(self.optimizers["generator"], losses["generator_loss"] + overexposure)
        return losses

    def _published_step(self, batch: Mapping[str, Tensor], step: Step) -> dict[str, Tensor]:
        """The discriminator takes an all-real step and then an all-fake one."""
        fake = self.model(step.normal(self.config.latent_size), batch["labels"])
        on_real = F.softplus(-self.discriminator(to_unit(batch["images"]))).mean()
        step.update(self.optimizers["discriminator"], on_real)
        on_fake = F.softplus(self.discriminator(fake.detach())).mean()
        step.update(self.optimizers["discriminator"], on_fake)
        fooling = F.softplus(-self.discriminator(fake)).mean()
        step.update(self.optimizers["generator"], fooling)
        return {"generator_loss": fooling, "discriminator_loss": on_real + on_fake}

    def samples(self, model: Synthesiser) -> np.ndarray:
        return model.sample(range(SAMPLE_COUNT))
