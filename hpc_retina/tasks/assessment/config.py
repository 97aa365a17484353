from typing import Annotated, Literal

from pydantic import Field

from hpc_retina.config.base import BACKBONE, Location, OneOrMany, Positional, flag
from hpc_retina.config.placement import SetCommand
from hpc_retina.errors import UserError

_FLAGS = {
    "enhanced": ("input", "quality_grader", "dr_grader"),
    "synthetic": ("runs", "backbone", "features", "cache", "sample"),
    "layers": ("fovea", "keep_flagged"),
}


class AssessSettings(SetCommand):
    """Measure synthetic sets, an enhanced set (with --input), or the layers of OCT scans."""

    sets: Annotated[list[Location], OneOrMany, Positional, Field(min_length=1, max_length=8)]
    """Up to eight synthetic sets; or one enhanced set, segmentation or set of labelled scans."""
    reference: Location | None = None
    """The real set. For an enhanced set, the clean one from which `degrade` made the input. For
    a segmentation, the set with its B-scans and labels, if that has been moved."""

    input: Location | None = None
    """Enhanced: the set that was enhanced. Images are paired by id."""
    quality_grader: Location | None = None
    """Enhanced: a run of `train grader`, for the share of rejects that become good."""
    dr_grader: Location | None = None
    """Enhanced: a run of `train grader --target dr_grade`, for the effect on DR grading."""

    runs: Annotated[list[Location], OneOrMany] = []  # noqa: RUF012
    """Synthetic: the runs that drew the sets, if they have been moved apart."""
    backbone: str = BACKBONE
    """Synthetic: DINOv2's weights, as a name on Hugging Face or a folder."""
    features: bool = True
    """Synthetic: measure the distances that need those weights."""
    cache: Location | None = None
    """Synthetic: where features are kept for next time (default: ~/.cache/hpc-retina/features)."""
    sample: Annotated[int, Field(ge=12, le=50_000)] = 5000
    """Synthetic: the most images of a set that the figures draw on. All get a row and a screen."""

    fovea: Annotated[Literal["detect", "middle"] | Location, Field(union_mode="left_to_right")] = (
        "detect"
    )
    """OCT: where the ETDRS grid is centred: on the detected fovea, on the middle of the scan, or as
    a table of id, fovea_scan and fovea_column says, for the volumes that it lists."""
    keep_flagged: bool = False
    """OCT: measure thickness in flagged B-scans too."""

    def require(self, kind: Literal["synthetic", "enhanced", "layers"]) -> None:
        """Refuse what does not go with the assessment that the sets call for."""
        if kind == "synthetic" and not self.reference:
            raise UserError("Give --reference for a synthetic set, or --input for an enhanced one.")
        if kind != "synthetic" and len(self.sets) > 1:
            start = "--input goes with one enhanced" if self.input else "Assess one OCT"
            raise UserError(f"{start} set at a time.")
        for name in sorted(self.model_fields_set):
            owner = next((owner for owner, names in _FLAGS.items() if name in names), kind)
            if "layers" in (owner, kind) and owner != kind:
                raise UserError(
                    f"{flag(name)} is {'only' if owner == 'layers' else 'not'} for OCT sets."
                )
            if owner != kind:
                raise UserError(
                    f"{flag(name)} {'does not go with' if self.input else 'needs'} --input."
                )
