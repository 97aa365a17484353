"""The settings of `ingest` and `export`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from hpc_retina.config.base import Added, Input, Location, OneOrMany, Positional, flag
from hpc_retina.config.placement import Command, SetCommand
from hpc_retina.ingest.oct.config import ScanFacts
from hpc_retina.ingest.recipes import ColumnNames, NamePattern, Recode


class IngestSettings(ScanFacts, Command):
    """Make a set of fundus photographs or OCT scans, with their labels and a split by patient."""

    example = "photos --labels grades.csv --size 256 --out sets/clinic"

    sources: Annotated[list[Location], OneOrMany, Positional, Field(min_length=1)]
    """Folders, zip or tar archives, split archives (train.zip.001) or single files."""
    dataset: str | Location | None = None
    """A recipe that says where a dataset keeps its images, labels and masks: your own TOML file,
    or one of aptos, brset, chase-db1, ddr, deepdrid, drive, eyepacs, eyeq, fives, hrf, idrid,
    messidor, messidor-2, odir, refuge, stare; for OCT, heidelberg, duke-dme, mgu, nr206,
    rathke-circular."""
    modality: Literal["fundus", "oct"] | None = None
    """What the files show (default: oct if they are in an OCT format, otherwise fundus)."""
    labels: Annotated[list[Location], OneOrMany] = []  # noqa: RUF012
    """Label tables with a row for each file: CSV files, workbooks, or folders or zips of them."""
    columns: ColumnNames = {}  # noqa: RUF012
    """Which heading of your tables holds which column, as NAME=HEADING, such as file=Photo
    dr_grade=Diagnosis. Repeat a name if each eye has its own heading. In a list without a header,
    number the columns: file=1 dr_grade=2."""
    recode: Annotated[Recode, Added(before={})] = {}  # noqa: RUF012
    """What your tables' or folders' codes mean, as COLUMN:CODE=MEANING, such as
    quality:1=good,0=reject dr_grade:5=unknown."""
    pattern: NamePattern | None = None
    """A regular expression for files' names. Its first group is the patient, as in '^(.+?)_', and
    each named group becomes a column. With a slash it sees folders too:
    '(?P<dr_grade>[^/]+)/[^/]+$'."""
    split_by_folder: Annotated[bool, Added(before=False)] = True
    """Take the split from folders named train, val and test, unless a table or recipe gives it."""
    cohort: Annotated[str | None, Added(before=None)] = None
    """A name for the numbering of patients that these files use, such as your clinic's. Equal ids
    in different cohorts are different people (default: the public dataset's name)."""
    like: Annotated[Location | None, Input, Added(before=None)] = None
    """A set that another tool has processed. The files are stored pixel for pixel, with that
    set's ids, fields of view and columns, so that `assess --input` can compare the two."""
    patient_key: Location | None = None
    """The secret key with which patient ids in files' headers are hashed (default:
    ~/.config/hpc-retina/patient.key)."""
    size: Annotated[int, Field(ge=16, le=4096)] = 256
    """Side of the stored photographs in pixels."""
    shard_size: PositiveInt | None = None
    """Files per shard (default: 500, or fewer to keep a shard under 256 MB)."""

    def scan_facts(self) -> dict[str, object]:
        """The OCT flags that were given."""
        return self.model_dump(include=set(ScanFacts.model_fields), exclude_defaults=True)

    def recipe_flags(self) -> dict[str, object]:
        """The flags that were given and that add to a recipe, under the recipe's keys."""
        names = ("columns", "recode", "pattern", "split_by_folder", "cohort")
        flags = self.model_dump(include={*names} & self.model_fields_set, exclude_none=True)
        is_oct = self.scan_facts() or self.modality == "oct"
        return flags | ({"oct": self.scan_facts()} if is_oct else {})

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.scan_facts() if self.modality == "fundus" else ():
            raise ValueError(f"{flag(name)} is for OCT scans, not for --modality fundus")
        ingest_flags = IngestSettings.model_fields.keys() - Command.model_fields
        unused = ingest_flags & self.model_fields_set - {"sources", "like", "pattern"}
        if self.like and unused:
            raise ValueError(f"{flag(min(unused))} has no effect with --like, so leave it out")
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
    nifti: Annotated[bool, Added(before=False)] = False
    """OCT: write each volume and its layers as NIfTI files, for ITK-SNAP and 3D Slicer."""
    columns: Annotated[list[str], OneOrMany, Added(before=[])] = []  # noqa: RUF012
    """Further columns to export beside the standard ones, such as age. `source` also keeps the
    names of the source folders."""
    hide_names: Annotated[bool, Added(before=False)] = False
    """Replace every id and patient id with a code, for files that are named after patients."""
