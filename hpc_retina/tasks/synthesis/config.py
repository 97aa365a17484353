from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from hpc_retina.config.base import Location, Positional, Seed, plain_name
from hpc_retina.config.placement import Command
from hpc_retina.training.config import FundusConfig


class SynthesisConfig(FundusConfig):
    """The settings that GANs and VAEs share."""

    architecture: Literal["retina", "kaplan"] = "retina"
    """`kaplan` is the published baseline, with its own step; it reads few of these settings."""
    condition: Annotated[str, AfterValidator(plain_name)] | None = None
    """A label column, such as dr_grade, whose classes `generate` can then be asked for."""
    latent_size: PositiveInt = 64
    """Dimensions of the latent code."""
    width: PositiveInt = 64
    """Channels at the finest level; they double at each coarser one."""
    depth: NonNegativeInt = 1
    """Residual blocks at each level."""
    detail_gain: NonNegativeFloat = 40
    """How much the fine detail that holds the vessels is magnified, to make it count."""
    backbone: str | None = None
    """DINOv2's weights, such as facebook/dinov2-small. With them, KID chooses the model to keep."""

    def pretrained(self) -> str | None:
        return self.backbone


class GanConfig(SynthesisConfig):
    """A generative adversarial network that draws synthetic photographs."""

    images: PositiveInt = 4_000_000
    average_images: NonNegativeFloat = 20_000

    discriminator_width: PositiveInt = 64
    """The discriminator's channels at its finest level."""
    discriminator_depth: NonNegativeInt = 1
    """Its residual blocks at each level."""
    loss: Literal["relativistic", "logistic", "hinge"] = "relativistic"
    """The adversarial loss."""
    penalty_weight: NonNegativeFloat = 1
    """Gamma, the weight of the R1 and R2 penalties, at 64 px. It is scaled by the area."""
    penalty_interval: PositiveInt = 8
    """The penalty is applied every this many steps, at as many times its weight."""
    augment: Annotated[float, Field(ge=0, le=2)] = 1
    """Strength of the differentiable augmentation of all that the discriminator sees."""
    generator_rate: PositiveFloat = 2e-4
    """The generator's highest learning rate."""
    discriminator_rate: PositiveFloat = 2e-4
    """The discriminator's highest learning rate."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Adam's first beta, for both."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "kaplan": {
            "architecture": "kaplan",
            "size": 64,
            "images": 2_560_000,
            "average_images": 0,
            "latent_size": 100,
            "width": 32,
            "generator_rate": 1e-3,
            "discriminator_rate": 1e-3,
        },
        "cpu": {
            "size": 64,
            "images": 180_000,
            "batch_size": 16,
            "average_images": 3_000,
            "validations": 10,
            "width": 32,
            "depth": 0,
            "discriminator_width": 24,
            "discriminator_depth": 0,
            "generator_rate": 8e-4,
            "discriminator_rate": 8e-4,
        },
        "smoke": {
            "images": 256,
            "batch_size": 8,
            "average_images": 0,
            "validations": 2,
            "width": 4,
            "depth": 0,
            "discriminator_width": 4,
            "discriminator_depth": 0,
        },
    }


class VaeConfig(SynthesisConfig):
    """A variational autoencoder that draws synthetic photographs."""

    images: PositiveInt = 2_000_000
    average_images: NonNegativeFloat = 10_000

    kl_weight: PositiveFloat = 4
    """Beta at 64 px; it is scaled by the area. More keeps codes nearer the prior, and blurs."""
    rate: PositiveFloat = 4e-4
    """The highest learning rate."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "kaplan": {
            "architecture": "kaplan",
            "size": 64,
            "images": 7_000_000,
            "batch_size": 100,
            "average_images": 0,
            "latent_size": 2,
            "width": 512,
            "kl_weight": 1,
            "rate": 1e-3,
        },
        "cpu": {
            "size": 64,
            "images": 50_000,
            "average_images": 2_000,
            "validations": 5,
            "width": 24,
            "depth": 0,
            "rate": 1.5e-3,
        },
        "smoke": {
            "images": 256,
            "batch_size": 8,
            "average_images": 0,
            "validations": 2,
            "width": 4,
            "depth": 0,
        },
    }


def _parse_mix(value: Any) -> Any:
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple):
        terms = [term.strip().lower() for word in value for term in str(word).split(",")]
        if terms == ["equal"]:
            return "equal"
        pairs = [term.partition("=") for term in terms]
        if len({name for name, _, _ in pairs}) < len(pairs):
            raise ValueError("a class is given twice")
        return {name.strip(): weight if equals else 1 for name, equals, weight in pairs}
    return {str(k).lower(): v for k, v in value.items()} if isinstance(value, dict) else value


class GenerateSettings(Command):
    """Draw a synthetic set from a trained GAN or VAE."""

    run: Annotated[Location, Positional]
    """The folder that `train gan` or `train vae` wrote."""
    count: Annotated[int, Field(gt=0, le=100_000_000)]
    """How many images to draw."""
    seed: Seed = 0
    """Image i depends only on the model, this seed and i."""
    mix: Annotated[dict[str, NonNegativeFloat] | Literal["equal"], BeforeValidator(_parse_mix)] = {}  # noqa: RUF012
    """For a conditional model: equal, or CLASS=WEIGHT..., such as 0=2 4=1 (default: as trained)."""
    screen: bool = True
    """Redraw near-copies of training images. Without it, a set may show patients."""
    shard_size: PositiveInt = 1000
    """Images per shard."""
