"""What a search may optimise: validation measures that hold none of the weights of a loss."""

from collections.abc import Mapping
from dataclasses import dataclass

PASSTHROUGH_DB = 35.0
"""The PSNR at which good photographs count as having passed an enhancer nearly unchanged."""


@dataclass(frozen=True)
class Objective:
    sign: int
    """1 where more is better, -1 where less is."""
    about: str
    idle: float | None = None
    """The score of a model that does nothing."""


_GUARD = (
    "on good validation photographs under cataract and blink, which training never uses. It is "
    f"negative unless undegraded ones come out within {PASSTHROUGH_DB:g} dB"
)
_SYNTHESIS = {
    "kid": Objective(-1, "KID between samples and validation images, on DINOv2's features"),
    "distance": Objective(
        -1, "the energy distance in colour and vessel pattern between samples and validation images"
    ),
}

OBJECTIVES: Mapping[str, Mapping[str, Objective]] = {
    "enhancer": {
        "restoration_db": Objective(1, f"the PSNR gained {_GUARD}", idle=0),
        "restoration_ssim": Objective(1, f"the SSIM gained {_GUARD}", idle=0),
    },
    "gan": _SYNTHESIS,
    "vae": _SYNTHESIS,
    "grader": {
        "auroc": Objective(1, "the mean AUROC over classes on validation images", idle=0.5),
        "kappa": Objective(1, "Cohen's kappa on validation images", idle=0),
        "quadratic_kappa": Objective(1, "quadratic kappa on validation images", idle=0),
    },
    "layers": {"error_px": Objective(-1, "the mean unsigned boundary error on validation scans")},
}
"""By method; the first is its default."""

YARDSTICKS = frozenset({"size", "target", "condition"})
"""Settings that change what the objective is measured on, so that trials could not be compared."""
