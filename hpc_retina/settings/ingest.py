from typing import Annotated

from pydantic import Field, PositiveInt

from hpc_retina.settings.base import Location, OneOrMany, Positional
from hpc_retina.settings.command import Command
from hpc_retina.settings.dataset import ColumnNames, NamePattern


class IngestSettings(Command):
    """Crop fundus photographs, join their labels and split them by patient, into a set."""

    sources: Annotated[list[Location], OneOrMany, Positional, Field(min_length=1)]
    """Folders, zip or tar archives, split archives (train.zip.001) or single photographs."""
    dataset: str | Location | None = None
    """A recipe for where the files are: eyeq, eyepacs, idrid, drive or your own TOML file."""
    labels: Annotated[list[Location], OneOrMany] = []  # noqa: RUF012
    """CSV or xlsx tables with a row for each photograph."""
    columns: ColumnNames = {}  # noqa: RUF012
    """Your tables' headings, as NAME=HEADING..., such as file=Photo patient=Subject."""
    pattern: NamePattern | None = None
    """A regular expression whose group finds the patient in a file's name, such as '^(.+?)_'."""
    patient_key: Location | None = None
    """The secret that hashes DICOM patient ids (default: ~/.config/hpc-retina/patient.key)."""
    size: Annotated[int, Field(ge=16, le=4096)] = 256
    """Side of the stored images in pixels."""
    shard_size: PositiveInt | None = None
    """Files per shard (default: 500, or fewer to keep a shard under 256 MB)."""
