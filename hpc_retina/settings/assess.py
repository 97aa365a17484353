from typing import Annotated, Self

from pydantic import Field, model_validator

from hpc_retina.settings.base import Location, OneOrMany, Positional, flag
from hpc_retina.settings.command import SetCommand

_FOR_ENHANCED = ("quality_grader", "dr_grader")
_FOR_SYNTHETIC = ("runs", "backbone", "features", "cache", "sample")


class AssessSettings(SetCommand):
    """Measure synthetic sets against real images or, with --input, an enhanced set."""

    sets: Annotated[list[Location], OneOrMany, Positional, Field(min_length=1, max_length=8)]
    """One enhanced set, or up to eight synthetic ones to compare."""
    reference: Location | None = None
    """The real set. For an enhanced set, the clean one from which `degrade` made the input."""

    input: Location | None = None
    """Enhanced: the set that was enhanced. Images are paired by id."""
    quality_grader: Location | None = None
    """Enhanced: a run of `train grader`, for the share of rejects that become good."""
    dr_grader: Location | None = None
    """Enhanced: a run of `train grader --target dr_grade`, for the effect on DR grading."""

    runs: Annotated[list[Location], OneOrMany] = []  # noqa: RUF012
    """Synthetic: the runs that drew the sets, if they have been moved apart."""
    backbone: str = "facebook/dinov2-small"
    """Synthetic: DINOv2's weights, as a name on Hugging Face or a folder."""
    features: bool = True
    """Synthetic: measure the distances that need those weights."""
    cache: Location | None = None
    """Synthetic: where features are kept for next time (default: ~/.cache/hpc-retina/features)."""
    sample: Annotated[int, Field(ge=12, le=50_000)] = 5000
    """Synthetic: the most images of a set that the figures draw on. All get a row and a screen."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.input or self.reference):
            raise ValueError("Give --reference for a synthetic set, or --input for an enhanced one")
        if self.input and len(self.sets) > 1:
            raise ValueError("--input goes with one enhanced set at a time")
        for name in self.model_fields_set & {*(_FOR_SYNTHETIC if self.input else _FOR_ENHANCED)}:
            raise ValueError(
                f"{flag(name)} {'does not go with' if self.input else 'needs'} --input"
            )
        return self
