from typing import Annotated

from hpc_retina.settings.base import Location, Positional
from hpc_retina.settings.command import SetCommand


class AssessSettings(SetCommand):
    """Measure whether an enhanced set is better than its input, and whether it lost anything."""

    set: Annotated[Location, Positional]
    """The enhanced set."""
    input: Location
    """The set that was enhanced. Images are paired by id."""
    reference: Location | None = None
    """The clean set, where the input was made from one by `degrade`."""
    quality_grader: Location | None = None
    """A run of `train grader`, for the share of rejects that become good."""
    dr_grader: Location | None = None
    """A run of `train grader --target dr_grade`, for the effect on DR grading."""
