"""The settings of the enhancer, `degrade`, `enhance` and their assessment."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from hpc_retina.config.base import Input, Location, Positional, Seed
from hpc_retina.config.method import FundusConfig, MethodSpec, Objective, TradeOff
from hpc_retina.config.placement import OtherCohortFlag, PluginSettings, SetCommand, Where
from hpc_retina.registry import AssessmentSpec

PASSTHROUGH_DB = 35.0
"""The PSNR at which good photographs count as having passed an enhancer nearly unchanged."""

Widths = Annotated[list[PositiveInt], Field(min_length=1, max_length=8)]


class EnhancerConfig(FundusConfig):
    """An optimal-transport enhancer that moves poor photographs towards good ones, unpaired."""

    images: PositiveInt = 400_000
    batch_size: PositiveInt = 16
    ema_halflife: NonNegativeFloat = 8_000

    source: Where = {"quality": ["reject"]}  # noqa: RUF012
    """The poor photographs, as a filter. With two sets, input=1 is the first of --data."""
    target: Where = {"quality": ["good"]}  # noqa: RUF012
    """The good photographs, as a filter."""
    match_grades: bool = True
    """Pair each source with a target of its DR grade, so that disease is not taken for a fault."""
    augment: Literal["none", "flips", "full"] = "flips"
    """`full` adds crops and rotations to the flips."""

    generator: Literal["relighting", "residual"] = "relighting"
    """`relighting` can only relight and amplify what is there; `residual` can draw anything."""
    widths: Widths = [32, 48, 64, 96]  # noqa: RUF012
    """The generator's channels at each level of its U, finest first."""
    depth: PositiveInt = 1
    """Residual blocks on each side of each level."""
    attention: bool = True
    """Efficient channel attention in each block."""
    view: Annotated[int, Field(ge=8)] = 64
    """Side in pixels of the reduced view that a relighting generator looks at."""
    knots: Annotated[int, Field(ge=2)] = 16
    """Control points along each side of a relighting generator's maps."""
    critic_widths: Widths = [16, 32, 64, 128, 128, 128]  # noqa: RUF012
    """The critic's channels after each halving."""

    transport_cost: Literal["ms-ssim", "l1", "l2"] = "ms-ssim"
    """How the distance from the input photograph is measured."""
    transport_weight: NonNegativeFloat = 40
    """Lambda: the price of departing from the input photograph."""
    penalty_weight: NonNegativeFloat = 10
    """Weight of the critic's gradient penalty."""
    colour_weight: NonNegativeFloat = 300
    """The price of changing a poor photograph's mean colour."""
    identity_weight: NonNegativeFloat = 300
    """The price of changing a good photograph."""
    paired_weight: NonNegativeFloat = 500
    """Weight of restoring good photographs that were spoilt on the fly."""
    detail_weight: NonNegativeFloat = 10
    """Within those two terms, the weight of errors in fine detail beside errors in light."""
    vessel_weight: NonNegativeFloat = 0.5
    """Within the paired term, the weight of vessels that stay fainter than they were."""
    standard_share: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The share of spoilt photographs that use the published degradation; the rest are random."""

    optimizer: Literal["adam", "rmsprop"] = "adam"
    """For both networks."""
    schedule: Literal["cosine", "step"] = "cosine"
    """`step` divides the rates by ten halfway."""
    generator_lr: PositiveFloat = 5e-4
    """The generator's highest learning rate."""
    critic_lr: PositiveFloat = 2e-4
    """The critic's highest learning rate."""
    least_passthrough_db: NonNegativeFloat = PASSTHROUGH_DB
    """In choosing the model to keep, each dB that good photographs fall below this costs one."""

    preset_help: ClassVar = {"ote-gan": "OTE-GAN (Zhu et al. 2023), as published."}
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "ote-gan": {
            "size": 256,
            "images": 1_200_000,
            "ema_halflife": 0,
            "augment": "full",
            "generator": "residual",
            "widths": [80, 128, 176],
            "depth": 2,
            "critic_widths": [64, 128, 128, 256, 256, 512, 512],
            "transport_weight": 40,
            "colour_weight": 0,
            "identity_weight": 0,
            "paired_weight": 0,
            "optimizer": "rmsprop",
            "schedule": "step",
            "generator_lr": 5e-5,
            "critic_lr": 1e-4,
            "least_passthrough_db": 0,
        },
        "cpu": {
            "size": 128,
            "images": 14_000,
            "batch_size": 8,
            "ema_halflife": 600,
            "validations": 7,
            "widths": [16, 32, 48, 64],
            "view": 32,
            "critic_widths": [8, 16, 32, 64, 64],
            "generator_lr": 1.5e-3,
            "critic_lr": 5e-4,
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
            "generator_lr": 2e-3,
        },
    }


class DegradeSettings(SetCommand):
    """Spoil a set's photographs by a seeded model of poor light, blur and artefacts."""

    example = "--data sets/clinic --where quality=good --out sets/degraded"

    data: Annotated[Location, Input]
    """The set to degrade."""
    kind: Literal["standard", "cataract", "blink"] = "standard"
    """`standard` is the published model. No enhancer is trained on the other two."""
    seed: Seed = 0
    """An image's degradation depends only on its id and this seed."""


class EnhanceSettings(OtherCohortFlag, PluginSettings, SetCommand):
    """Apply a trained enhancer to a set, at the set's own size."""

    example = "runs/enhancer --data sets/clinic --out sets/enhanced"

    run: Annotated[Location, Positional, Input]
    """The folder that `train enhancer` wrote."""
    data: Annotated[Location, Input]
    """The set to enhance."""


class EnhancementFlags(OtherCohortFlag):
    """The flags of `assess` for an enhanced set."""

    input: Annotated[Location | None, Input] = None
    """Enhanced set: the set that was enhanced. Images are paired by id."""
    quality_grader: Annotated[Location | None, Input] = None
    """Enhanced set: a run of `train grader`, for the share of rejects that become good."""
    dr_grader: Annotated[Location | None, Input] = None
    """Enhanced set: a run of `train grader --target dr_grade`, for the effect on DR grading."""


_GUARD = (
    "on good validation photographs under cataract and blink, which training never uses. It is "
    f"negative unless undegraded ones come out within {PASSTHROUGH_DB:g} dB"
)
ENHANCER = MethodSpec(
    "enhancer",
    EnhancerConfig,
    "hpc_retina.tasks.enhancement.method:EnhancerMethod",
    {
        "restoration_db": Objective(1, f"the PSNR gained {_GUARD}", idle=0),
        "restoration_ssim": Objective(1, f"the SSIM gained {_GUARD}", idle=0),
    },
    fixed_in_search=("size", "target"),
    trade_off=TradeOff(
        "passthrough_db",
        "Fidelity: PSNR of good photographs to themselves (dB)",
        "held_out_gain_db",
        "Quality: gain (dB)",
        x_needed=PASSTHROUGH_DB,
    ),
)
ENHANCEMENT_ASSESSMENT = AssessmentSpec(
    "an enhanced set, given with --input",
    EnhancementFlags,
    applies=lambda options, holds: options.input is not None,
    job_name="tasks.enhancement.assess:EnhancementAssessment",
)
