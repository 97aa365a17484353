"""The settings of the GAN, the VAE, `generate` and their assessment."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hpc_retina.config.base import (
    BACKBONE,
    Added,
    Input,
    Location,
    OneOrMany,
    Positional,
    Seed,
    plain_name,
)
from hpc_retina.config.method import FundusConfig, MethodSpec, Objective, Pretrained
from hpc_retina.config.placement import Command, OtherCohortFlag, PluginSettings
from hpc_retina.registry import AssessmentSpec

RESNET = "timm/resnet18.a1_in1k"


class SynthesisConfig(FundusConfig):
    """The settings that GANs and VAEs share."""

    not_in_kaplan: ClassVar[tuple[str, ...]] = ("depth", "detail_gain")

    architecture: Literal["retina", "kaplan"] = "retina"
    """`retina` is built for fundus photographs. `kaplan` is the published baseline."""
    condition: Annotated[str, AfterValidator(plain_name)] | None = None
    """A label column, such as dr_grade, whose classes `generate` can then be asked for."""
    latent_size: PositiveInt = 64
    """Dimensions of the latent code."""
    width: PositiveInt = 64
    """The generator's channels at its finest level. They double at each coarser one."""
    depth: NonNegativeInt = 1
    """The generator's residual blocks at each level."""
    detail_gain: NonNegativeFloat = 40
    """How much the losses magnify fine detail, which is where the vessels are."""
    backbone: Annotated[str | None, Pretrained] = None
    """DINOv2's weights, such as facebook/dinov2-small. With them, KID picks the best model."""

    @property
    def variant(self) -> str | None:
        return "kaplan" if self.architecture == "kaplan" else None

    def unused_settings(self) -> dict[str, str]:
        return dict.fromkeys(self.not_in_kaplan if self.variant else (), "--architecture kaplan")


class GanConfig(SynthesisConfig):
    """A generative adversarial network (GAN) that generates synthetic photographs."""

    not_in_kaplan = (
        *SynthesisConfig.not_in_kaplan,
        *("discriminator_width", "discriminator_depth", "loss", "augment", "adam_beta1"),
        *("penalty_weight", "penalty_interval", "resnet_features", "resnet"),
    )
    preset_help: ClassVar = {"kaplan": "The DCGAN of Kaplan (2017), as published."}

    images: PositiveInt = 4_000_000
    ema_halflife: NonNegativeFloat = 20_000

    discriminator_width: PositiveInt = 64
    """The discriminator's channels at its finest level."""
    discriminator_depth: NonNegativeInt = 1
    """The discriminator's residual blocks at each level."""
    loss: Literal["relativistic", "logistic", "hinge"] = "relativistic"
    """The adversarial loss."""
    penalty_weight: NonNegativeFloat = 1
    """Gamma, the weight of the R1 and R2 penalties, at 64 px. It is scaled by the area."""
    penalty_interval: PositiveInt = 8
    """Lazy regularisation: apply the gradient penalty once in this many steps."""
    resnet_features: Annotated[bool, Added(before=False)] = False
    """Add two discriminator heads that read a frozen ResNet-18's features (a projected GAN)."""
    resnet: Annotated[str, Pretrained, Added(before=RESNET)] = RESNET
    """ResNet-18's weights, as a name on Hugging Face or a folder."""
    augment: Annotated[float, Field(ge=0, le=2)] = 1
    """Strength of the differentiable augmentation (DiffAugment) of the discriminator's input."""
    generator_lr: PositiveFloat = 2e-4
    """The generator's peak learning rate."""
    discriminator_lr: PositiveFloat = 2e-4
    """The discriminator's peak learning rate."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Adam's beta1, for the generator and the discriminator."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "kaplan": {
            "architecture": "kaplan",
            "size": 64,
            "images": 2_560_000,
            "ema_halflife": 0,
            "latent_size": 100,
            "width": 32,
            "generator_lr": 1e-3,
            "discriminator_lr": 1e-3,
        },
        "cpu": {
            "size": 64,
            "images": 90_000,
            "resnet_features": True,
            "batch_size": 16,
            "ema_halflife": 3_000,
            "validations": 10,
            "width": 32,
            "depth": 0,
            "discriminator_width": 24,
            "discriminator_depth": 0,
            "generator_lr": 8e-4,
            "discriminator_lr": 8e-4,
        },
        "smoke": {
            "images": 256,
            "batch_size": 8,
            "ema_halflife": 0,
            "validations": 2,
            "width": 4,
            "depth": 0,
            "discriminator_width": 4,
            "discriminator_depth": 0,
        },
    }

    def unused_settings(self) -> dict[str, str]:
        unused = {} if self.penalty_weight else {"penalty_interval": "--penalty-weight 0"}
        unused |= {} if self.resnet_features else {"resnet": "--no-resnet-features"}
        return unused | super().unused_settings()


class VaeConfig(SynthesisConfig):
    """A variational autoencoder (VAE) that generates synthetic photographs."""

    preset_help: ClassVar = {"kaplan": "The dense VAE of Kaplan (2017), as published."}

    images: PositiveInt = 2_000_000
    ema_halflife: NonNegativeFloat = 10_000

    kl_weight: PositiveFloat = 4
    """Weight of the KL term (beta) at 64 px; it is scaled by the area. More blurs the images."""
    lr: PositiveFloat = 4e-4
    """The peak learning rate."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "kaplan": {
            "architecture": "kaplan",
            "size": 64,
            "images": 7_000_000,
            "batch_size": 100,
            "ema_halflife": 0,
            "latent_size": 2,
            "width": 512,
            "kl_weight": 1,
            "lr": 1e-3,
        },
        "cpu": {
            "size": 64,
            "images": 50_000,
            "ema_halflife": 2_000,
            "validations": 5,
            "width": 24,
            "depth": 0,
            "lr": 1.5e-3,
        },
        "smoke": {
            "images": 256,
            "batch_size": 8,
            "ema_halflife": 0,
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


class GenerateSettings(PluginSettings, Command):
    """Generate a synthetic set from a trained GAN, VAE or other generative model."""

    example = "runs/gan --count 10000 --out sets/synthetic"

    run: Annotated[Location, Positional, Input]
    """The run of a generative model, such as the --out of `train gan`."""
    count: Annotated[int, Field(gt=0, le=100_000_000)]
    """How many images to generate."""
    seed: Seed = 0
    """Random seed. Image i depends only on the model, this seed and i."""
    mix: Annotated[dict[str, NonNegativeFloat] | Literal["equal"], BeforeValidator(_parse_mix)] = {}  # noqa: RUF012
    """For a conditional model: equal, or CLASS=WEIGHT..., such as 0=2 4=1 (default: as trained)."""
    screen: bool = True
    """Redraw near-copies of training images. Without it, a set may show patients."""
    screen_poses: Annotated[bool, Added(before=False)] = True
    """Also look for copies that are turned or zoomed. Without it, screening is faster."""
    shard_size: PositiveInt = 1000
    """Images per shard."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.screen and self.screen_poses and "screen_poses" in self.model_fields_set:
            raise ValueError("--screen-poses has no effect with --no-screen. Leave it out")
        return self


class SynthesisFlags(OtherCohortFlag):
    """The flags of `assess` for synthetic sets."""

    runs: Annotated[list[Location], OneOrMany, Input] = []  # noqa: RUF012
    """Synthetic sets: the runs that generated them, if those have been moved."""
    backbone: str = BACKBONE
    """Synthetic sets: DINOv2's weights, as a name on Hugging Face or a folder."""
    features: bool = True
    """Synthetic sets: measure KID, the Fréchet distance (FID on DINOv2), precision and recall."""
    cache: Location | None = None
    """Synthetic sets: where features are cached (default: ~/.cache/hpc-retina/features)."""
    sample: Annotated[int, Field(ge=12, le=50_000)] = 5000
    """Synthetic sets: how many images of each set the metrics use. All are screened for copies."""


SYNTHESIS_OBJECTIVES = {
    "kid": Objective(-1, settings={"backbone": BACKBONE}),
    "distance": Objective(-1),
}
_FIXED_IN_SEARCH = ("size", "condition", "backbone")
GAN = MethodSpec(
    "gan",
    GanConfig,
    "hpc_retina.tasks.synthesis.gan:Gan",
    SYNTHESIS_OBJECTIVES,
    variants={"kaplan": "hpc_retina.tasks.synthesis.kaplan:KaplanGan"},
    fixed_in_search=_FIXED_IN_SEARCH,
    meanings="hpc_retina.tasks.synthesis.meanings:TRAINING",
)
VAE = MethodSpec(
    "vae",
    VaeConfig,
    "hpc_retina.tasks.synthesis.vae:Vae",
    SYNTHESIS_OBJECTIVES,
    variants={"kaplan": "hpc_retina.tasks.synthesis.kaplan:KaplanVae"},
    fixed_in_search=_FIXED_IN_SEARCH,
    meanings="hpc_retina.tasks.synthesis.meanings:TRAINING",
)
SYNTHESIS_ASSESSMENT = AssessmentSpec(
    "a synthetic set",
    SynthesisFlags,
    applies=lambda options, holds: options.reference is not None,
    job_name="tasks.synthesis.assess:make_job",
    several_sets=True,
)
