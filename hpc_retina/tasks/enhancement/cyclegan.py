"""The CycleGAN baseline (Zhu et al. 2017): two generators that must undo each other."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from hpc_retina.nn.schedules import set_learning_rate
from hpc_retina.tasks.enhancement.config import EnhancerConfig
from hpc_retina.tasks.enhancement.networks import Enhancer
from hpc_retina.tasks.enhancement.unpaired import UnpairedMethod
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import frozen
from hpc_retina.training.precision import mixed_precision
from hpc_retina.training.step import Losses, Step

_ADAM_BETAS = (0.5, 0.999)


def _normalised(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
    return nn.Sequential(convolution, nn.InstanceNorm2d(convolution.out_channels))


def _reflecting(inputs: int, outputs: int, kernel: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, padding_mode="reflect")


def _initialise(network: nn.Module) -> None:
    for parameter in network.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=0.02)
        else:
            nn.init.zeros_(parameter)


class CycleGanGenerator(Enhancer):
    """CycleGAN's ResNet generator, which draws a whole new picture."""

    architecture = "cyclegan-enhancer"
    safeguarded = False

    def __init__(self, size: int, widths: Sequence[int], depth: int) -> None:
        super().__init__(size, widths=widths, depth=depth)
        self.encoder = nn.Sequential(_normalised(_reflecting(3, widths[0], 7)), nn.ReLU())
        self.decoder = nn.Sequential(_reflecting(widths[0], 3, 7), nn.Tanh())
        for narrow, wide in pairwise(widths):
            self.encoder.extend([_normalised(nn.Conv2d(narrow, wide, 3, 2, 1)), nn.ReLU()])
            up = _normalised(nn.ConvTranspose2d(wide, narrow, 3, 2, 1, output_padding=1))
            self.decoder.insert(0, nn.Sequential(up, nn.ReLU()))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                _normalised(_reflecting(widths[-1], widths[-1], 3)),
                nn.ReLU(),
                _normalised(_reflecting(widths[-1], widths[-1], 3)),
            )
            for _ in range(depth)
        )
        _initialise(self)

    def correction(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        drawn = self._draw(images)[..., : self.size, : self.size]
        return torch.ones_like(images), drawn - images

    @mixed_precision
    def _draw(self, images: Tensor) -> Tensor:
        features = self.encoder(2 * images - 1)
        for block in self.blocks:
            features = features + block(features)
        drawn: Tensor = (self.decoder(features) + 1) / 2
        return drawn


class PatchDiscriminator(nn.Module):
    """A PatchGAN, which scores overlapping patches: of 70 px, with the published four widths."""

    def __init__(self, size: int, widths: Sequence[int]) -> None:
        super().__init__()
        widths = widths[: size.bit_length() - 2]  # small images take only the layers that fit
        self.layers = nn.Sequential(nn.Conv2d(3, widths[0], 4, 2, 1), nn.LeakyReLU(0.2))
        for level, (inputs, outputs) in enumerate(pairwise(widths), start=2):
            convolution = nn.Conv2d(inputs, outputs, 4, 1 if level == len(widths) else 2, 1)
            self.layers.extend([_normalised(convolution), nn.LeakyReLU(0.2)])
        self.layers.append(nn.Conv2d(widths[-1], 1, 4, 1, 1))
        _initialise(self)

    @mixed_precision
    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.layers(2 * images - 1)
        return scores


class CycleGanMethod(UnpairedMethod):
    """Trains CycleGAN with least-squares adversarial, cycle and identity losses."""

    models = (CycleGanGenerator,)

    def __init__(self, config: EnhancerConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.model = CycleGanGenerator(data.size, config.widths, config.depth)
        self.degrader = CycleGanGenerator(data.size, config.widths, config.depth)
        self.discriminators = nn.ModuleList(
            PatchDiscriminator(data.size, config.critic_widths) for _ in ("good", "poor")
        )

    def make_optimizers(self) -> dict[str, Optimizer]:
        generators = [*self.model.parameters(), *self.degrader.parameters()]
        return {
            "generator": torch.optim.Adam(generators, betas=_ADAM_BETAS),
            "critic": torch.optim.Adam(self.discriminators.parameters(), betas=_ADAM_BETAS),
        }

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        config, decay = self.config, self.decay(step)
        set_learning_rate(self.optimizers["generator"], config.generator_lr * decay)
        set_learning_rate(self.optimizers["critic"], config.critic_lr * decay)
        poor, poor_mask = self.augmented(batch, "sources", step)
        good, good_mask = self.augmented(batch, "targets", step)

        def translate_rows(rows: slice) -> tuple[Tensor, Tensor]:
            enhanced = self.model(poor[rows], poor_mask[rows])
            return enhanced, self.degrader(good[rows], good_mask[rows])

        translate = step.once(translate_rows)

        def discriminator_loss(rows: slice) -> tuple[Tensor, Losses]:
            fakes = [fake.detach() for fake in translate(rows)]
            real_error = self._least_squares([good[rows], poor[rows]], 1)
            loss = (real_error + self._least_squares(fakes, 0)) / 2
            return loss, {"discriminator": loss}

        def generator_loss(rows: slice) -> tuple[Tensor, Losses]:
            enhanced, degraded = translate(rows)
            with frozen(self.discriminators):
                adversarial = self._least_squares([enhanced, degraded], 1)
            cycle = _l1(self.degrader(enhanced, poor_mask[rows]), poor[rows])
            cycle = cycle + _l1(self.model(degraded, good_mask[rows]), good[rows])
            identity = _l1(self.model(good[rows], good_mask[rows]), good[rows])
            identity = identity + _l1(self.degrader(poor[rows], poor_mask[rows]), poor[rows])
            loss = adversarial + config.cycle_weight * cycle + config.identity_weight * identity
            return loss, {"adversarial": adversarial, "cycle": cycle, "identity": identity}

        losses = step.update(self.optimizers["critic"], discriminator_loss)
        return losses | step.update(self.optimizers["generator"], generator_loss)

    def _least_squares(self, good_and_poor: Sequence[Tensor], label: float) -> Tensor:
        pairs = zip(self.discriminators, good_and_poor, strict=True)
        return torch.stack(
            [(judge(images) - label).square().mean() for judge, images in pairs]
        ).sum()


def _l1(images: Tensor, originals: Tensor) -> Tensor:
    """On the published scale, where images run from -1 to 1."""
    return 2 * F.l1_loss(images, originals)
