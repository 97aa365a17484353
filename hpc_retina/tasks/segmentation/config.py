"""The settings of `train segmenter` and `segment`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from hpc_retina.builtin import RunLocation
from hpc_retina.config.base import Input, OneOrMany, Positional
from hpc_retina.config.method import FundusConfig, MethodSpec, Objective
from hpc_retina.tasks.apply_config import ApplySettings

SEEN_BY_SEGMENTER = "seen_by_segmenter"
"""The column that marks the patients whom a segmenter was trained or validated on."""


class SegmenterConfig(FundusConfig):
    """A U-Net that finds masks in photographs, such as vessels, lesions or the optic disc."""

    max_size: ClassVar[int] = 1536

    size: Annotated[int, Field(ge=16, le=1536)] | None = None
    images: PositiveInt = 400_000
    """Length of training, in patches seen. Raising it continues a finished run."""
    batch_size: PositiveInt = 16

    masks: Annotated[list[str], OneOrMany] = []  # noqa: RUF012
    """The masks to learn, such as vessels optic_disc (default: all the drawn ones).
    predicted_vessels also uses the predictions of a segmented set, where no mask was drawn."""
    patch_size: Annotated[int, Field(ge=16, le=1536)] = 256
    """Side of a training patch, in pixels at --size."""
    width: Annotated[int, Field(ge=4, le=256)] = 48
    """Channels of the U-Net's finest level."""
    depth: Annotated[int, Field(ge=1, le=6)] = 5
    """Levels of the U-Net. Each one more doubles how far it sees."""
    flips: bool = True
    """Predict the mean over four mirror images: slightly better, and four times slower."""
    smoothing: Annotated[float, Field(ge=0, le=4)] = 0
    """Sigma in pixels of a Gaussian blur before predicting. About 0.5 helps a model that learnt
    from clean photographs to find faint vessels in noisy ones."""
    threshold: Annotated[float, Field(ge=0.01, le=0.99)] | None = None
    """The probability from which a pixel is in a mask (default: for each mask, the one with the
    best Dice on the validation patients)."""
    lr: PositiveFloat = 3e-3
    """Peak learning rate, of Muon for the filters and of AdamW for the other weights."""
    weight_decay: NonNegativeFloat = 0.05
    """Decoupled weight decay of the filters."""
    cross_entropy_weight: NonNegativeFloat = 2.0
    """Weight of the cross-entropy, beside the Dice loss."""
    augmentation: Annotated[float, Field(ge=0, le=2)] = 0.7
    """Strength of the random changes of colour, contrast, sharpness and noise. Use 1 for a model
    that must work on other cameras."""
    min_zoom: Annotated[float, Field(ge=0.25, le=4)] = 0.8
    """The smallest random magnification of a training patch."""
    max_zoom: Annotated[float, Field(ge=0.25, le=4)] = 1.25
    """The largest random magnification of a training patch."""
    distractors: bool = False
    """Paint lesions, light reflexes and choroidal vessels on the patches. Only for vessel masks."""
    mask_gain: Annotated[float, Field(ge=1, le=4)] = 1
    """Multiplies the share of each pixel that a training mask covers. Above 1 it keeps vessels that
    are thinner than a pixel at --size."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "cpu": {
            "images": 48_000,
            "batch_size": 8,
            "validations": 4,
            "patch_size": 128,
            "width": 32,
            "lr": 8e-3,
            "augmentation": 0.4,
            "min_zoom": 0.87,
            "max_zoom": 1.15,
        },
        "smoke": {
            "images": 800,
            "batch_size": 8,
            "validations": 2,
            "patch_size": 32,
            "width": 8,
            "depth": 2,
            "flips": False,
            "lr": 3e-2,
            "augmentation": 0.2,
        },
    }

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_zoom > self.max_zoom:
            raise ValueError("--min-zoom must not be above --max-zoom")
        return self


SEGMENTER = MethodSpec(
    "segmenter",
    SegmenterConfig,
    "hpc_retina.tasks.segmentation.method:SegmenterMethod",
    {
        "aupr": Objective(1, idle=0),
        "dice": Objective(1, idle=0),
    },
    fixed_in_search=("size", "masks", "min_zoom", "max_zoom"),
    meanings="hpc_retina.tasks.segmentation.meanings:TRAINING",
)


class SegmentSettings(ApplySettings):
    """Find vessels, lesions or the disc in photographs, or the layer boundaries in OCT scans."""

    example = "builtin:vessels --files photos --out masks"

    run: Annotated[RunLocation, Positional, Input]
    """For photographs: builtin:vessels, builtin:lesions or a run of `train segmenter`. For OCT: a
    run of `train layers`, or the path of Rathke's model2D.mat for circular scans."""

    @property
    def set_path(self) -> Path:
        """--data, for the jobs that read a set."""
        assert self.data
        return self.data
