"""The settings of `train vessel-gan`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from hpc_retina.builtin import display_name, locate
from hpc_retina.config.base import Input, plain_name
from hpc_retina.config.method import FundusConfig, MethodSpec, Pretrained
from hpc_retina.tasks.synthesis.config import RESNET, SYNTHESIS_OBJECTIVES

MIN_SIZE = 64


def _run_name(run: Any) -> str:
    return display_name(locate(str(run)))


class VesselGanConfig(FundusConfig):
    """Synthetic photographs with exact masks: it grows a vessel tree, and a GAN paints the eye."""

    images: PositiveInt = 3_000_000
    """Length of training, in images seen. Each gives one patch. Raising it continues a run."""
    batch_size: PositiveInt = 64
    ema_halflife: NonNegativeFloat = 30_000

    condition: Annotated[str, AfterValidator(plain_name)] | None = None
    """A label column whose classes `generate` can then be asked for. With dr_grade, eyes get
    lesions that fit their grade, with masks."""
    segmenter: Annotated[str, BeforeValidator(_run_name), Pretrained, Input] = "builtin:vessels"
    """The run that finds the vessels of the images that have no vessel mask."""
    eyes: Annotated[int, Field(ge=1, le=100_000)] = 10_000
    """The most train images that are traced and learnt from, spread evenly over the classes. Each
    worker holds 50 kB for each."""
    patch_size: Annotated[int, Field(ge=32, le=512, multiple_of=16)] = 128
    """Side in pixels of the patches that the painter learns from."""
    width: PositiveInt = 64
    """The painter's channels at its finest level."""
    depth: PositiveInt = 3
    """The painter's convolutions at each of its four levels."""
    discriminator_width: PositiveInt = 64
    """The discriminator's channels at its finest level."""
    resnet: Annotated[str, Pretrained] = RESNET
    """ResNet-18's weights, as a name on Hugging Face or a folder. It is frozen, and the
    discriminator reads its features."""
    resnet_features: bool = True
    """Let the discriminator read ResNet-18's features. Without them the texture is poorer."""
    l1_weight: NonNegativeFloat = 1.5
    """Weight of the L1 loss, which holds the painted vessels to their masks."""
    texture_weight: NonNegativeFloat = 1
    """Weight of the loss on the strength of each of ResNet-18's features in a patch."""
    growth_width: Annotated[int, Field(ge=8)] = 256
    """The hidden units of the growth model."""
    tips: PositiveInt = 128
    """How many steps of an eye's vessels the growth model learns from, each time it sees it."""
    background_width: Annotated[int, Field(ge=2)] = 48
    """The channels of the background's VAE."""
    latent_size: PositiveInt = 48
    """Dimensions of the background's latent code."""
    kl_weight: PositiveFloat = 0.03
    """Weight of the VAE's KL term (beta). More makes backgrounds plainer."""
    generator_lr: PositiveFloat = 3e-4
    """The painter's peak learning rate."""
    discriminator_lr: PositiveFloat = 6e-4
    """The discriminator's peak learning rate."""
    lr: PositiveFloat = 1e-3
    """The peak learning rate of the growth model, the VAE and the models of traits and lesions."""
    backbone: Annotated[str | None, Pretrained] = None
    """DINOv2's weights, such as facebook/dinov2-small. With them, KID picks the best model."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "cpu": {
            "images": 48_000,
            "batch_size": 8,
            "ema_halflife": 1_500,
            "validations": 3,
            "eyes": 2_000,
            "patch_size": 64,
            "width": 32,
            "depth": 2,
            "discriminator_width": 32,
            "growth_width": 192,
            "tips": 64,
            "background_width": 32,
            "generator_lr": 9e-4,
            "discriminator_lr": 1.2e-3,
            "lr": 2e-3,
        },
        "smoke": {
            "images": 128,
            "batch_size": 8,
            "ema_halflife": 0,
            "validations": 1,
            "eyes": 6,
            "patch_size": 32,
            "width": 4,
            "depth": 1,
            "discriminator_width": 4,
            "resnet_features": False,
            "growth_width": 8,
            "tips": 8,
            "background_width": 2,
            "latent_size": 4,
        },
    }

    def unused_settings(self) -> dict[str, str]:
        unused = () if self.resnet_features else ("resnet", "texture_weight")
        return dict.fromkeys(unused, "--no-resnet-features")


VESSEL_GAN = MethodSpec(
    "vessel-gan",
    VesselGanConfig,
    "hpc_retina.tasks.synthesis.vessel_gan.method:VesselGan",
    SYNTHESIS_OBJECTIVES,
    fixed_in_search=("size", "condition", "backbone", "segmenter", "eyes"),
    meanings="hpc_retina.tasks.synthesis.vessel_gan.meanings:TRAINING",
)
