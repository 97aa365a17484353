"""The settings of `train layers`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from hpc_retina.config.base import Added
from hpc_retina.config.method import MethodConfig, MethodSpec, Objective

_PATCH_IMAGES = 16  # one step of the training loop, which then saves and validates the model
_NETWORK_SETTINGS = (
    "images",
    "batch_size",
    "ema_halflife",
    "max_grad_norm",
    "validations",
    "width",
    "depth",
    "crop_columns",
    "lesion_share",
    "lr",
    "weight_decay",
)


class LayersConfig(MethodConfig):
    """A model of the layer boundaries in OCT B-scans: an appearance term and a shape prior."""

    images: PositiveInt = 400_000
    """Length of training in crops of B-scans. Raising it continues a finished run."""
    batch_size: PositiveInt = 16
    ema_halflife: NonNegativeFloat = 4_000

    appearance: Literal["network", "patches"] = "network"
    """The appearance model, which finds boundaries in the image: a U-Net, or the Gaussian patch
    model of Rathke et al., which is fitted in one step."""
    column_step: Annotated[int, Field(ge=1, le=16)] | None = None
    """Boundaries are sought in every so many columns, and interpolated between them (default: 4,
    or less for scans of under 448 columns)."""
    coupling: Annotated[float, Field(ge=0.001, le=10)] = 0.3
    """How strongly the shape prior pulls each column (the paper's alpha). Lower values follow the
    image more, and are slower."""
    modes: Annotated[int, Field(ge=0, le=200)] = 20
    """Number of principal components of the training shapes in the shape prior."""
    windows: Annotated[int, Field(ge=4, le=64)] = 24
    """Number of overlapping windows of a scan in which the shape prior can adapt to disease."""
    adaptation: NonNegativeFloat = 1.5
    """How far the shape prior can adapt in each window, in standard deviations of the training
    shapes. 0 turns adaptation off."""
    width: PositiveInt = 32
    """Channels of the U-Net's finest level."""
    depth: Annotated[int, Field(ge=1, le=6)] = 4
    """How many times the U-Net halves the rows."""
    crop_columns: Annotated[int, Field(ge=16)] = 256
    """Width of a training crop, in columns. Its height follows from the retina's thickness."""
    lesion_share: Annotated[float, Field(ge=0, le=1), Added(before=0.0)] = 0.4
    """Share of the training crops that get a simulated lesion: drusen, a detachment, oedema, a
    macular hole or a shadow."""
    lr: PositiveFloat = 3e-3
    """Peak learning rate of AdamW."""
    weight_decay: NonNegativeFloat = 0.05
    """Weight decay of AdamW."""

    modality = "oct"
    preset_help: ClassVar = {"rathke": "The patch model of Rathke et al. (2014), with no network."}
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "cpu": {
            "images": 16_000,
            "batch_size": 4,
            "ema_halflife": 400,
            "validations": 4,
            "width": 16,
            "crop_columns": 192,
            "lr": 6e-3,
        },
        "rathke": {
            "appearance": "patches",
            "coupling": 0.1,
            "adaptation": 0,
            "ema_halflife": 0,
            "validations": 1,
        },
        "smoke": {
            "images": 400,
            "batch_size": 4,
            "ema_halflife": 0,
            "validations": 2,
            "column_step": 4,
            "modes": 4,
            "width": 8,
            "depth": 2,
            "crop_columns": 48,
            "lesion_share": 0,
            "lr": 2e-2,
        },
    }

    @model_validator(mode="before")
    @classmethod
    def _fit_patches_in_one_step(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("appearance") != "patches":
            return values
        return values | {"images": _PATCH_IMAGES, "batch_size": _PATCH_IMAGES}

    def unused_settings(self) -> dict[str, str]:
        unused = {}
        if self.appearance == "patches":
            unused = dict.fromkeys(_NETWORK_SETTINGS, "--appearance patches")
        if not self.adaptation:
            unused["windows"] = "--adaptation 0"
        return unused


LAYERS = MethodSpec(
    "layers",
    LayersConfig,
    "hpc_retina.tasks.oct_layers.method:LayersMethod",
    {"error_px": Objective(-1)},
    meanings="hpc_retina.tasks.oct_layers.meanings:TRAINING",
)
