"""What an OCT file does not say about itself: flags of `ingest`, and a recipe's `[oct]` table."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hpc_retina.config.base import Added, Settings

# The names of an OCT recipe's masks, one for each grader.
LAYERS = "layers"
SECOND_LAYERS = "second_layers"

# These bounds catch millimetres, in which headers and papers often give spacings.
MIN_UM = 0.5
MAX_UM = {"axial_um": 50, "lateral_um": 500, "between_scans_um": 5000, "um_per_degree": 1000}

Region = int | tuple[int, int, int]
"""A layer's grey level or palette index in a mask, or its red, green and blue."""


def _usual_case(order: Any) -> Any:
    return str(order).lower() if "-" in str(order) else str(order).upper()


ScanPattern = Annotated[
    Literal["line", "volume", "radial", "circle"], BeforeValidator(lambda name: str(name).lower())
]
ScanOrder = Annotated[
    Literal["superior-first", "inferior-first", "TSNIT", "TINST", "NSTIN", "NITSN"],
    BeforeValidator(_usual_case),
]
AxialUm = Annotated[float, Field(ge=MIN_UM, le=MAX_UM["axial_um"])]
LateralUm = Annotated[float, Field(ge=MIN_UM, le=MAX_UM["lateral_um"])]
BetweenScansUm = Annotated[float, Field(ge=MIN_UM, le=MAX_UM["between_scans_um"])]
UmPerDegree = Annotated[float, Field(ge=MIN_UM, le=MAX_UM["um_per_degree"])]


class ScanFacts(Settings):
    """The flags of `ingest` that describe OCT scans."""

    axial_um: AxialUm | None = None
    """OCT: micrometres between rows, for files that do not state it."""
    lateral_um: LateralUm | None = None
    """OCT: micrometres between columns, for files that do not state it."""
    between_scans_um: BetweenScansUm | None = None
    """OCT: micrometres between the B-scans of an even raster, for files that do not state it."""
    um_per_degree: Annotated[UmPerDegree | None, Added(before=None)] = None
    """OCT: micrometres of retina in one degree, for E2E files, which give only angles. It is about
    290 in a human eye of normal length."""
    scan_pattern: ScanPattern | None = None
    """OCT: how the B-scans lie, for files that do not state it (default: line, or volume if the
    distance between them is known)."""
    scan_order: ScanOrder | None = None
    """OCT: where a raster starts, or the order in which a circle passes the quadrants, for files
    that do not state it."""
    by_folder: bool = False
    """OCT: stack the pictures in each folder into one volume, in the order of their numbers."""


class MatlabVariables(Settings):
    """The variables in which a MATLAB file keeps a volume."""

    bscans: str
    """Rows x columns x scans."""
    raw: bool = False
    """Whether the B-scans are a Spectralis's linear values."""
    lines: str | None = None
    """Boundaries x columns x scans, in this file or in the one that `masks.layers` names."""
    second_lines: str | None = None
    """The same from a second grader."""
    first_row: Literal[0, 1] = 1
    """The number that the lines give the top row."""


class Scans(ScanFacts):
    """The `[oct]` table of a dataset recipe."""

    volume_scans: int | None = None
    """Only a file with this many B-scans is an even raster."""
    boundaries: list[Annotated[str, Field(min_length=1)]] = []  # noqa: RUF012
    """The names of the drawn boundaries, top down."""
    regions: list[Region] = []  # noqa: RUF012
    """The layers of a mask, top down. Black is the background."""
    ignored: list[Region] = []  # noqa: RUF012
    """What else a mask holds, such as the optic disc."""
    mat: MatlabVariables | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.boundaries)) < len(self.boundaries):
            raise ValueError("give each of the boundaries a name of its own")
        if self.regions and len(self.boundaries) != len(self.regions) + 1:
            raise ValueError(f"{len(self.regions)} regions need {len(self.regions) + 1} boundaries")
        values = [*self.regions, *self.ignored]
        if len({type(value) for value in values}) > 1 or len(set(values)) < len(values):
            raise ValueError("give each region its own value: all grey levels, or all colours")
        if self.mat and self.mat.lines and not self.boundaries:
            raise ValueError("name the boundaries that mat.lines holds")
        return self
