"""The settings of the grader and `grade`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hpc_retina.builtin import RunLocation
from hpc_retina.config.base import BACKBONE, Added, Input, Positional, plain_name
from hpc_retina.config.method import FundusConfig, MethodSpec, Objective, Pretrained
from hpc_retina.tasks.apply_config import ApplySettings


class GraderConfig(FundusConfig):
    """A classifier for image quality, DR grade or any other label column."""

    images: PositiveInt = 400_000
    batch_size: PositiveInt = 64
    ema_halflife: NonNegativeFloat = 5_000

    target: Annotated[str, AfterValidator(plain_name)] = "quality"
    """The label column to predict."""
    simulate_faults: Annotated[bool, Added(before=False)] = False
    """Learn quality without labels, from simulated faults on the set's sharpest photographs."""
    network: Literal["dinov2", "resnet", "contrast"] = "dinov2"
    """`dinov2` builds on pretrained features. `resnet` (with channel attention) and `contrast` (a
    small network for image quality) start from random weights."""
    backbone: Annotated[str, Pretrained] = BACKBONE
    """DINOv2's weights: a name on Hugging Face, or a folder with a copy of its files."""
    tuned_blocks: NonNegativeInt = 0
    """How many of DINOv2's last blocks are fine-tuned. With 0, features are computed once."""
    width: PositiveInt = 64
    """Channels of the first layer of the `resnet` or `contrast` network."""
    blocks: Annotated[list[PositiveInt], Field(min_length=1, max_length=5)] = [3, 4, 6, 3]  # noqa: RUF012
    """Bottleneck blocks in each of the ResNet's stages."""
    lr: PositiveFloat = 3e-4
    """Peak learning rate of AdamW. It warms up, and then follows a cosine."""
    weight_decay: NonNegativeFloat = 0.1
    """Weight decay of AdamW."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """Dropout rate before the last layer."""
    balance: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Class weighting: 0 weights all images alike, and 1 weights all classes alike."""

    preset_help: ClassVar = {
        "resnet50": "A ResNet-50 with channel attention, from scratch.",
        "faults": "Image quality without labels, from simulated faults, as builtin:quality.",
    }
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "resnet50": {"network": "resnet", "images": 1_200_000, "lr": 1e-3, "dropout": 0},
        "cpu": {"size": 128, "images": 60_000, "ema_halflife": 3_000, "validations": 10},
        "faults": {
            "simulate_faults": True,
            "network": "contrast",
            "width": 16,
            "size": 128,
            "images": 40_000,
            "batch_size": 32,
            "lr": 4e-3,
            "dropout": 0,
            "ema_halflife": 2_000,
            "validations": 4,
        },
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

    @property
    def variant(self) -> str | None:
        return "faults" if self.simulate_faults else None

    def unused_settings(self) -> dict[str, str]:
        by_network = {
            "dinov2": ("width", "blocks"),
            "resnet": ("backbone", "tuned_blocks"),
            "contrast": ("backbone", "tuned_blocks", "blocks"),
        }
        unused = dict.fromkeys(by_network[self.network], f"--network {self.network}")
        by_faults = ("target", "balance") if self.simulate_faults else ()
        return unused | dict.fromkeys(by_faults, "--simulate-faults")


class GradeSettings(ApplySettings):
    """Classify photographs by quality, DR grade or another label, and score that where labelled."""

    example = "builtin:quality --files photographs/ --out results/quality"

    run: Annotated[RunLocation, Positional, Input]
    """builtin:quality, or a run of `train grader`."""
    save_set: Annotated[bool, Added(before=False)] = False
    """Make --out a copy of the set too, with the predictions as a column such as
    predicted_quality, for use in --where and as training labels."""

    @model_validator(mode="after")
    def _check_save_set(self) -> Self:
        if self.save_set and self.files:
            raise ValueError("--save-set copies a set. Ingest the files, and give that as --data")
        return self


GRADER = MethodSpec(
    "grader",
    GraderConfig,
    "hpc_retina.tasks.grading.method:GraderMethod",
    {
        "auroc": Objective(1, idle=0.5),
        "kappa": Objective(1, idle=0),
        "quadratic_kappa": Objective(1, idle=0),
    },
    variants={"faults": "hpc_retina.tasks.grading.method:SimulatedFaultsMethod"},
    fixed_in_search=("size", "target", "simulate_faults"),
    not_inherited=("simulate_faults",),
    meanings="hpc_retina.tasks.grading.meanings:TRAINING",
)
