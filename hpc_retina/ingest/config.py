"""The settings of `ingest` and `export`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from hpc_retina.config.base import Added, Input, Location, OneOrMany, Positional, flag
from hpc_retina.config.placement import Command, SetCommand
from hpc_retina.ingest.oct.config import ScanFacts
from hpc_retina.ingest.recipes import ColumnNames, NamePattern


class IngestSettings(ScanFacts, Command):
    """Make a set of fundus photographs or OCT scans, with their labels and a split by patient."""

    example = "photos --labels grades.csv --size 256 --out sets/clinic"

    sources: Annotated[list[Location], OneOrMany, Positional, Field(min_length=1)]
    """Folders, zip or tar archives, split archives (train.zip.001) or single files."""
    dataset: str | Location | None = None
    """A recipe for where the files are: eyeq, eyepacs, idrid, drive; heidelberg, duke-dme, mgu,
    nr206, rathke-circular; or your own TOML file."""
    modality: Literal["fundus", "oct"] | None = None
    """What the files show (default: oct if they are .vol, E2E, OCT DICOM or TIFF stacks)."""
    labels: Annotated[list[Location], OneOrMany] = []  # noqa: RUF012
    """CSV or xlsx tables with a row for each file."""
    columns: ColumnNames = {}  # noqa: RUF012
    """Your tables' headings, as NAME=HEADING..., such as file=Photo patient=Subject."""
    pattern: NamePattern | None = None
    """A regular expression whose group finds the patient in a file's name, such as '^(.+?)_'."""
    patient_key: Location | None = None
    """The secret that hashes headers' patient ids (default: ~/.config/hpc-retina/patient.key)."""
    size: Annotated[int, Field(ge=16, le=4096)] = 256
    """Side of the stored photographs in pixels."""
    shard_size: PositiveInt | None = None
    """Files per shard (default: 500, or fewer to keep a shard under 256 MB)."""

    def scan_facts(self) -> dict[str, object]:
        """Those of the OCT flags that were given."""
        return self.model_dump(include=set(ScanFacts.model_fields), exclude_defaults=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.scan_facts() if self.modality == "fundus" else ():
            raise ValueError(f"{flag(name)} is for OCT scans, not for --modality fundus")
        return self


class ExportSettings(SetCommand):
    """Write a set as PNG and CSV files, into a folder or one zip."""

    example = "sets/synthetic --out synthetic.zip"

    set: Annotated[Location, Positional, Input]
    """The set to export."""
    out: Location
    """The folder to write, or a file name ending in .zip."""
    masks: bool = False
    """Also write each photograph's field of view and other masks, or each B-scan's layers."""
    columns: Annotated[list[str], OneOrMany, Added(before=[])] = []  # noqa: RUF012
    """Further columns to export beside the standard ones, such as age. `source` also keeps the
    names of the source folders."""
    hide_names: Annotated[bool, Added(before=False)] = False
    """Replace every id and patient id with a code, for files that are named after patients."""
