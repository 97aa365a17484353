"""Training our GAN, with R1 and R2 gradient penalties and differentiable augmentation."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from hpc_retina.nn.augmentation import DIFF_AUGMENT_DRAWS, diff_augment
from hpc_retina.nn.resnet import CHANNELS, ResnetFeatures
from hpc_retina.nn.schedules import plateau, set_learning_rate
from hpc_retina.tasks.synthesis.config import GanConfig
from hpc_retina.tasks.synthesis.method import DecoderMethod
from hpc_retina.tasks.synthesis.networks import Discriminator, Layout, view
from hpc_retina.tasks.synthesis.patch_critic import PatchCritic
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import frozen, to_unit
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


_FEATURE_WEIGHT = 0.25


class FeatureHeads(nn.Module):
    """Patch critics on a frozen ResNet-18's features of a `view` (Sauer et al. 2021)."""

    def __init__(self, weights: Path, width: int, classes: int) -> None:
        super().__init__()
        self.resnet, self.classes = ResnetFeatures(weights), max(1, classes)
        self.critics = nn.ModuleList(PatchCritic(n, width, 0, self.classes) for n in CHANNELS)

    def forward(self, planes: Tensor, labels: Tensor) -> list[Tensor]:
        """Each head's (N, places) scores."""
        features = self.resnet(planes[:, :3] / 2 + planes[:, 3:4])  # colour, and magnified detail
        code = labels[:, None] == torch.arange(self.classes, device=labels.device)
        pairs = zip(self.critics, features, strict=True)
        return [critic(maps, code.to(planes.dtype)) for critic, maps in pairs]


class Gan(DecoderMethod[GanConfig]):
    """A `RetinaDecoder` trained against a discriminator that sees magnified detail."""

    def __init__(self, config: GanConfig, data: TrainingData) -> None:
        super().__init__(config, data, batch_norm=True)
        shape = config.discriminator_width, config.discriminator_depth
        self.discriminator = Discriminator(data.size, *shape, len(self.model.classes))
        self.feature_heads = None
        if config.resnet_features:
            self.feature_heads = FeatureHeads(
                data.pretrained["resnet"], 2 * config.discriminator_width, len(self.model.classes)
            )

    def make_optimizers(self) -> dict[str, Optimizer]:
        adam = partial(torch.optim.Adam, betas=(self.config.adam_beta1, 0.99), fused=True)
        discriminating = [*self.discriminator.parameters()]
        discriminating += self.feature_heads.critics.parameters() if self.feature_heads else []
        return {
            "generator": adam(self.model.parameters()),
            "discriminator": adam(discriminating),
        }

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        config, model, labels = self.config, self.model, batch["labels"]
        decay = plateau(step.progress)
        set_learning_rate(self.optimizers["generator"], config.generator_lr * decay)
        set_learning_rate(self.optimizers["discriminator"], config.discriminator_lr * decay)
        latent, augmentation_noise = (
            step.normal(config.latent_size),
            step.uniform(2, DIFF_AUGMENT_DRAWS),
        )
        penalised = bool(config.penalty_weight) and step.number % config.penalty_interval == 0
        discriminator_term, generator_term = LOSSES[config.loss]
        real_scores = latent.new_empty(len(latent))

        def augmented_view(images: Tensor, rows: slice, side: int) -> Tensor:
            # Each fake has a real image's layout, so that the layout gives nothing away.
            planes = view(images, Layout.of(batch, rows), config.detail_gain)
            return diff_augment(planes, config.augment, augmentation_noise[rows, side])

        @step.once
        def paint(rows: slice) -> tuple[Tensor, Tensor]:
            painted = model.paint(latent[rows], Layout.of(batch, rows))
            overexposure = F.relu(painted - 1).mean()  # where the clamp passes no gradient
            return augmented_view(painted.clamp(0.0, 1.0), rows, 1), overexposure

        def discriminator_loss(rows: slice) -> tuple[Tensor, Losses]:
            real = augmented_view(to_unit(batch["images"][rows]), rows, 0)
            both = torch.cat([real, paint(rows)[0].detach()]).requires_grad_(penalised)
            with FLOAT32.applied() if penalised else nullcontext():
                scores = self.discriminator(both, labels[rows].repeat(2))
            real_scores[rows] = scores.detach()[: len(real)]
            losses = {"discriminator_loss": (loss := discriminator_term(*scores.chunk(2)).mean())}
            if self.feature_heads:
                heads = self.feature_heads(both.detach(), labels[rows].repeat(2))
                hinges = (LOSSES["hinge"][0](*head.chunk(2)).mean() for head in heads)
                loss = loss + _FEATURE_WEIGHT * sum(hinges)
            if penalised:  # lazy R1 + R2: applied at intervals, with a weight to match
                (gradient,) = torch.autograd.grad(scores.sum(), both, create_graph=True)
                losses["penalty"] = gradient.square().sum((1, 2, 3)).mean()
                weight = config.penalty_weight * config.penalty_interval * self.area
                loss = loss + weight * losses["penalty"]
            return loss, losses

        def generator_loss(rows: slice) -> tuple[Tensor, Losses]:
            fake, overexposure = paint(rows)
            with frozen(self.discriminator):
                loss = generator_term(
                    real_scores[rows], self.discriminator(fake, labels[rows])
                ).mean()
            total = loss + overexposure
            if self.feature_heads:
                with frozen(self.feature_heads.critics):
                    heads = self.feature_heads(fake, labels[rows])
                total = total + _FEATURE_WEIGHT * sum(F.relu(1 - head).mean() for head in heads)
            return total, {"generator_loss": loss}

        losses = step.update(self.optimizers["discriminator"], discriminator_loss)
        return losses | step.update(self.optimizers["generator"], generator_loss)
