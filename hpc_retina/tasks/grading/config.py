"""The settings of the grader and `grade`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from hpc_retina.config.base import BACKBONE, Input, Location, Positional, plain_name
from hpc_retina.config.method import FundusConfig, MethodSpec, Objective, Pretrained
from hpc_retina.config.placement import OtherCohortFlag, PluginSettings, SetCommand


class GraderConfig(FundusConfig):
    """A classifier for image quality, DR grade or any other label column."""

    images: PositiveInt = 400_000
    batch_size: PositiveInt = 64
    ema_halflife: NonNegativeFloat = 5_000

    target: Annotated[str, AfterValidator(plain_name)] = "quality"
    """The column to predict."""
    network: Literal["dinov2", "resnet"] = "dinov2"
    """`dinov2` builds on pretrained features; `resnet` has channel attention and starts blank."""
    backbone: Annotated[str, Pretrained] = BACKBONE
    """DINOv2's weights: a name on Hugging Face, or a folder with a copy of its files."""
    tuned_blocks: NonNegativeInt = 0
    """How many of DINOv2's last blocks are trained too. With none, features are computed once."""
    width: PositiveInt = 64
    """Channels of the ResNet's stem."""
    blocks: Annotated[list[PositiveInt], Field(min_length=1, max_length=5)] = [3, 4, 6, 3]  # noqa: RUF012
    """Bottleneck blocks in each of the ResNet's stages."""
    lr: PositiveFloat = 3e-4
    """The highest learning rate of AdamW."""
    weight_decay: NonNegativeFloat = 0.1
    """AdamW's pull of the weights towards zero."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The share of features hidden from the last layer in training."""
    balance: Annotated[float, Field(ge=0, le=1)] = 0.5
    """How far rare classes are weighted up: 0 not at all, 1 until all classes count alike."""

    preset_help: ClassVar = {"resnet50": "A ResNet-50 with channel attention, from scratch."}
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "resnet50": {"network": "resnet", "images": 1_200_000, "lr": 1e-3, "dropout": 0},
        "cpu": {"size": 128, "images": 60_000, "ema_halflife": 3_000, "validations": 10},
        "smoke": {
            "network": "resnet",
            "width": 4,
            "blocks": [1, 1],
            "images": 512,
            "batch_size": 16,
            "ema_halflife": 0,
            "validations": 2,
            "lr": 1e-2,
            "dropout": 0,
        },
    }

    def unused_settings(self) -> dict[str, str]:
        unused = ("width", "blocks") if self.network == "dinov2" else ("backbone", "tuned_blocks")
        return dict.fromkeys(unused, f"--network {self.network}")


class GradeSettings(OtherCohortFlag, PluginSettings, SetCommand):
    """Classify a set with a trained grader, and score it where labels exist."""

    example = "runs/grader --data sets/clinic --out results/grades"

    run: Annotated[Location, Positional, Input]
    """The folder that `train grader` wrote."""
    data: Annotated[Location, Input]
    """The set to grade."""


GRADER = MethodSpec(
    "grader",
    GraderConfig,
    "hpc_retina.tasks.grading.method:GraderMethod",
    {
        "auroc": Objective(1, "the mean AUROC over classes on validation images", idle=0.5),
        "kappa": Objective(1, "Cohen's kappa on validation images", idle=0),
        "quadratic_kappa": Objective(1, "quadratic kappa on validation images", idle=0),
    },
    fixed_in_search=("size", "target"),
)
