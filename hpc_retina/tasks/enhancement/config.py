"""The settings of the enhancer, `degrade`, `enhance` and their assessment."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from hpc_retina.builtin import RunLocation
from hpc_retina.config.base import Added, Input, Location, OneOrMany, Positional, Seed
from hpc_retina.config.method import FundusConfig, MethodSpec, Objective, TradeOff
from hpc_retina.config.placement import OtherCohortFlag, SetCommand, Where
from hpc_retina.registry import AssessmentSpec
from hpc_retina.tasks.apply_config import ApplySettings

PASSTHROUGH_DB = 40.0
"""The PSNR at which good photographs count as having passed an enhancer nearly unchanged."""
MEAN_GAIN_PASSTHROUGH_DB = 35.0
"""The looser limit of the objectives `restoration_db` and `restoration_ssim`."""
MAX_FALSE_SPOT_SHARE = 0.03
"""The share of photographs that may gain a red or a bright spot."""
WANTED_GAIN_DB = {"standard": 7.5, "cataract": 1.5, "blink": 4.5, "dim": 6.0}
"""What a good enhancer gains under each degradation. A search measures gains against these."""
DEFAULT_SIZE = 256

Widths = Annotated[list[PositiveInt], Field(min_length=1, max_length=8)]

_PAIRED_SETTINGS = (
    *("paired_loss", "random_faults", "degraded_copies"),
    *("standard_share", "vessel_weight", "redness_weight"),
)
_TRANSPORT_SETTINGS = (
    *("transport_cost", "transport_weight", "penalty_weight", "colour_weight", "colour_jitter"),
    *("paired_weight", "detail_weight", "optimizer", *_PAIRED_SETTINGS),
)
_UNUSED_BY_GENERATOR = {
    "restoring": ("attention", "cycle_weight"),
    "relighting": ("cycle_weight",),
    "residual": ("view", "knots", "cycle_weight"),
    "cyclegan": ("attention", "view", "knots", *_TRANSPORT_SETTINGS),
}
_BASELINE = {
    "size": 256,
    "images": 1_200_000,
    "ema_halflife": 0,
    "max_grad_norm": None,
    "colour_jitter": 0,
    "least_passthrough_db": 0,
}
_OTE_GAN = _BASELINE | {
    "augment": "full",
    "generator": "residual",
    "widths": [80, 128, 176],
    "depth": 2,
    "critic_widths": [64, 128, 128, 256, 256, 512, 512],
    "transport_weight": 40,
    "identity_weight": 0,
    "paired_weight": 0,
    "optimizer": "rmsprop",
    "schedule": "step",
    "generator_lr": 5e-5,
    "critic_lr": 1e-4,
}


class EnhancerConfig(FundusConfig):
    """An optimal-transport enhancer that moves poor photographs towards good ones, unpaired."""

    images: PositiveInt = 200_000
    batch_size: PositiveInt = 16
    ema_halflife: NonNegativeFloat = 2_000
    max_grad_norm: Annotated[PositiveFloat | None, Added(before=None)] = 20
    """Clip the norm of each network's gradient to this value."""
    size: Annotated[int, Field(ge=16, le=1024)] | None = None
    """Side in pixels that the model trains at (default: the side of the set's images, and at most
    256 for the `restoring` generator)."""

    source: Where = {"quality": ["reject"]}  # noqa: RUF012
    """The poor photographs, as a filter. With two sets, input=1 is the first of --data."""
    target: Where = {"quality": ["good"]}  # noqa: RUF012
    """The good photographs, as a filter."""
    match_grades: bool = True
    """Pair each source with a target of its DR grade, so that disease is not taken for a fault."""
    augment: Literal["none", "flips", "full"] = "flips"
    """Random changes to training images. `full` adds crops and rotations to the flips."""
    colour_jitter: Annotated[float, Field(ge=0, le=0.5), Added(before=0)] = 0.03
    """How far the exposure and colour of good photographs are varied in training. Raise it for a
    model that must serve other cameras than its own."""

    generator: Literal["restoring", "relighting", "residual", "cyclegan"] = "restoring"
    """`restoring` removes reflections, undoes blur and relights, and `relighting` only relights.
    The published `residual` and `cyclegan` can draw anything, and have no safeguards."""
    widths: Widths = [48, 64, 96, 128]  # noqa: RUF012
    """The generator's channels at each level, finest first."""
    depth: PositiveInt = 1
    """Residual blocks on each side of each of the generator's levels; for `cyclegan`, in all."""
    attention: bool = True
    """Use efficient channel attention (ECA) in each of the generator's blocks."""
    view: Annotated[int, Field(ge=8)] = 64
    """Side in pixels of the reduced view from which the generator judges the light."""
    knots: Annotated[int, Field(ge=2)] = 16
    """Control points along each side of the generator's maps of light."""
    critic_widths: Widths = [16, 32, 64, 128, 128]  # noqa: RUF012
    """The critic's channels after each halving of the image."""

    transport_cost: Literal["ms-ssim", "l1", "l2"] = "ms-ssim"
    """How the distance of an enhanced photograph from its input is measured."""
    transport_weight: NonNegativeFloat = 1
    """Lambda: the weight of the transport cost, which keeps a photograph near its input."""
    penalty_weight: NonNegativeFloat = 10
    """Weight of the critic's gradient penalty."""
    colour_weight: NonNegativeFloat = 0
    """Weight of the loss for changing a poor photograph's mean colour."""
    identity_weight: NonNegativeFloat = 70
    """Weight of the identity loss, for changing a good photograph."""
    paired_weight: NonNegativeFloat = 16
    """Weight of the paired loss, for failing to restore good photographs degraded on the fly."""
    paired_loss: Annotated[Literal["log", "relative"], Added(before="relative")] = "log"
    """The paired loss is the logarithm of the error, or its share of the degraded image's error."""
    random_faults: Annotated[Literal["by-cause", "mixed"], Added(before="mixed")] = "by-cause"
    """`by-cause` makes a copy mainly hazy, dark or unevenly lit. `mixed` draws each fault apart."""
    degraded_copies: Annotated[int, Field(ge=1, le=16), Added(before=1)] = 4
    """How many degraded copies of each good photograph the paired loss uses."""
    standard_share: Annotated[float, Field(ge=0, le=1)] = 0.4
    """The share of those copies that get the published degradation. The rest get random faults."""
    detail_weight: NonNegativeFloat = 2
    """In the identity and paired losses, the weight of fine detail relative to light."""
    vessel_weight: NonNegativeFloat = 0
    """In the paired loss, the weight of vessels that come out fainter than they were."""
    redness_weight: Annotated[NonNegativeFloat, Added(before=0)] = 5
    """In the paired loss, the weight of spots that come out redder than they were."""
    cycle_weight: Annotated[NonNegativeFloat, Added(before=10)] = 10
    """Weight of CycleGAN's cycle-consistency loss."""

    optimizer: Literal["muon", "adam", "rmsprop"] = "muon"
    """The optimiser. `muon` trains the generator's filters, and leaves other weights to Adam."""
    schedule: Literal["cosine", "step", "linear"] = "cosine"
    """The learning-rate schedule. From halfway, `step` is a tenth and `linear` falls to zero."""
    generator_lr: PositiveFloat = 1e-3
    """The generator's peak learning rate. Muon uses five times this."""
    critic_lr: PositiveFloat = 5e-4
    """The critic's peak learning rate."""
    validation_images: Annotated[PositiveInt, Added(before=256)] = 96
    """The most good val images that each validation degrades and enhances."""
    least_passthrough_db: NonNegativeFloat = PASSTHROUGH_DB
    """The PSNR from their input that good photographs should keep. When the best model is chosen,
    each dB below this cancels a dB of gain."""

    preset_help: ClassVar = {
        "ote-gan": "OTE-GAN (Zhu et al. 2023), as published.",
        "ott-gan": "OTT-GAN (Wang et al. 2022): OTE-GAN's networks with a squared-error cost.",
        "cyclegan": "CycleGAN (Zhu et al. 2017).",
    }
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "ote-gan": _OTE_GAN,
        "ott-gan": _OTE_GAN | {"transport_cost": "l2", "transport_weight": 1000},
        "cyclegan": {
            **_BASELINE,
            "generator": "cyclegan",
            "widths": [64, 128, 256],
            "depth": 9,
            "critic_widths": [64, 128, 256, 512],
            "identity_weight": 5,
            "schedule": "linear",
            "generator_lr": 2e-4,
            "critic_lr": 2e-4,
        },
        "cpu": {
            "images": 12_000,
            "batch_size": 6,
            "ema_halflife": 200,
            "validations": 2,
            "widths": [32, 48, 64],
            "view": 32,
            "critic_widths": [16, 32, 48, 64],
            "generator_lr": 2e-3,
            "critic_lr": 1e-3,
        },
        "smoke": {
            "images": 64,
            "batch_size": 4,
            "ema_halflife": 0,
            "validations": 2,
            "widths": [4, 8],
            "view": 16,
            "knots": 8,
            "critic_widths": [4, 8, 8],
            "degraded_copies": 2,
            "optimizer": "adam",
            "generator_lr": 2e-3,
        },
    }

    @property
    def variant(self) -> str | None:
        return "cyclegan" if self.generator == "cyclegan" else None

    def unused_settings(self) -> dict[str, str]:
        unused: dict[str, str] = {}
        if not self.paired_weight:
            unused |= dict.fromkeys(_PAIRED_SETTINGS, "--paired-weight 0")
            if not self.identity_weight:
                unused["detail_weight"] = "--paired-weight 0 and --identity-weight 0"
        cause = f"--generator {self.generator}"
        return unused | dict.fromkeys(_UNUSED_BY_GENERATOR[self.generator], cause)


class DegradeSettings(SetCommand):
    """Degrade a set's photographs by a seeded model of poor light, blur and artefacts."""

    example = "--data sets/clinic --where quality=good --out sets/degraded"

    data: Annotated[Location, Input]
    """The set to degrade."""
    kind: Literal["standard", "cataract", "blink", "dim"] = "standard"
    """`standard` is the published model, which enhancers train on. `cataract` adds haze, `blink`
    an eyelid's shadow and motion, and `dim` underexposure and floaters."""
    seed: Seed = 0
    """An image's degradation depends only on its id and this seed."""


class EnhanceSettings(ApplySettings):
    """Apply a trained enhancer to a set or to files of photographs, at their own size."""

    example = "runs/enhancer --data sets/clinic --out sets/enhanced"

    run: Annotated[RunLocation, Positional, Input]
    """The folder that `train enhancer` wrote, or builtin:enhancer."""
    strength: Annotated[float, Field(ge=0, le=1), Added(before=1)] = 1
    """How much of the enhancement to apply, from 0 (the input) to 1 (all of it)."""


class EnhancementFlags(OtherCohortFlag):
    """The flags of `assess` for an enhanced set."""

    input: Annotated[Location | None, Input] = None
    """Enhanced set: the set that was enhanced. Images are paired by id."""
    quality_grader: Annotated[RunLocation | None, Input] = None
    """Enhanced set: builtin:quality or a run of `train grader`, to see how its verdicts move."""
    dr_grader: Annotated[RunLocation | None, Input] = None
    """Enhanced set: a run of `train grader --target dr_grade`, for the effect on DR grading."""
    segmenters: Annotated[list[RunLocation], OneOrMany, Input] = []  # noqa: RUF012
    """Enhanced set: runs of `train segmenter`, for vessel Dice and new lesions (default:
    builtin:vessels and builtin:lesions, for sets of 256 px or more)."""
    segment: Annotated[bool, Added(before=True)] = True
    """Enhanced set: run the segmenters, which take most of the time."""


ENHANCER = MethodSpec(
    "enhancer",
    EnhancerConfig,
    "hpc_retina.tasks.enhancement.method:EnhancerMethod",
    {
        "restoration_db": Objective(1, idle=0),
        "restoration_ssim": Objective(1, idle=0),
        "weakest_restoration": Objective(1, idle=0),
    },
    variants={"cyclegan": "hpc_retina.tasks.enhancement.cyclegan:CycleGanMethod"},
    fixed_in_search=("size", "target"),
    not_inherited=("source", "target"),
    trade_off=TradeOff(
        "passthrough_db",
        "Fidelity: PSNR of good photographs to themselves (dB)",
        "held_out_gain_db",
        "Quality: gain (dB)",
        x_needed=PASSTHROUGH_DB,
    ),
    meanings="hpc_retina.tasks.enhancement.meanings:TRAINING",
)
ENHANCEMENT_ASSESSMENT = AssessmentSpec(
    "an enhanced set, given with --input",
    EnhancementFlags,
    applies=lambda options, holds: options.input is not None,
    job_name="tasks.enhancement.assess:EnhancementAssessment",
)
