"""What an OCT file does not say about itself: flags of `ingest`, and a recipe's `[oct]` table."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hpc_retina.config.base import Settings

LAYERS, SECOND_LAYERS = "layers", "second_layers"
"""The masks of an OCT recipe, one for each grader."""

Region = int | tuple[int, int, int]
"""A layer's grey level or palette index in a mask, or its red, green and blue."""
# The bounds catch millimetres, in which headers and papers often give these.
MIN_UM, MAX_UM = 0.5, {"axial_um": 50, "lateral_um": 500, "between_scans_um": 5000}


def _order(name: Any) -> Any:
    return str(name).lower() if "-" in str(name) else str(name).upper()


class ScanFacts(Settings):
    axial_um: Annotated[float, Field(ge=MIN_UM, le=MAX_UM["axial_um"])] | None = None
    """OCT: micrometres between rows, for files that do not state it."""
    lateral_um: Annotated[float, Field(ge=MIN_UM, le=MAX_UM["lateral_um"])] | None = None
    """OCT: micrometres between columns, for files that do not state it."""
    between_scans_um: Annotated[float, Field(ge=MIN_UM, le=MAX_UM["between_scans_um"])] | None = (
        None
    )
    """OCT: micrometres between the B-scans of an even raster, for files that do not state it."""
    scan_pattern: (
        Annotated[
            Literal["line", "volume", "radial", "circle"], BeforeValidator(lambda n: str(n).lower())
        ]
        | None
    ) = None
    """OCT: how the B-scans lie, for files that do not state it (default: line, or volume if the
    distance between them is known)."""
    scan_order: (
        Annotated[
            Literal["superior-first", "inferior-first", "TSNIT", "TINST", "NSTIN", "NITSN"],
            BeforeValidator(_order),
        ]
        | None
    ) = None
    """OCT: where a raster starts, or the quadrants that a circle passes, if files do not say."""
    by_folder: bool = False
    """OCT: the pictures in each folder are the B-scans of one volume, in name order."""


class Variables(Settings):
    """Where a MATLAB file keeps a volume."""

    bscans: str
    """Rows x columns x scans."""
    raw: bool = False
    """Whether they are a Spectralis's linear values."""
    lines: str | None = None
    """Boundaries x columns x scans, here or in the file that `masks.layers` names."""
    second_lines: str | None = None
    first_row: Literal[0, 1] = 1
    """The number that the lines give the top row."""


class Scans(ScanFacts):
    volume_scans: int | None = None
    """Only a file with this many B-scans is an even raster."""
    boundaries: list[Annotated[str, Field(min_length=1)]] = []  # noqa: RUF012
    """Their names, top down."""
    regions: list[Region] = []  # noqa: RUF012
    """The layers of a mask, top down. Black is the background."""
    ignored: list[Region] = []  # noqa: RUF012
    """What else a mask holds, such as the optic disc."""
    mat: Variables | None = None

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
