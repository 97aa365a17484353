"""The table of OCT file formats. To add one, write its reader and give it a row here.

Readers are named, not imported, because their libraries are slow to load or optional.
"""

from typing import NamedTuple


class ScanFormat(NamedTuple):
    """One kind of OCT file, and how to read it."""

    name: str
    suffixes: tuple[str, ...]
    reader: str
    """`module:function` in this package. It takes a `ScanFile` and yields its volumes."""
    always_oct: bool = True
    """Whether the suffix alone shows that the file is an OCT scan."""
    names_patient: bool = False
    """Whether the file can give a patient and a date, which need the patient key."""
    stored_per_byte: float = 1.0
    """Roughly how much of a shard each byte of the file takes."""
    extra: tuple[str, str] | None = None
    """The optional library that the reader imports, and the extra that installs it."""


FORMATS = (
    ScanFormat(
        "Heidelberg raw", ("vol",), "heidelberg:read_vol", names_patient=True, stored_per_byte=0.55
    ),
    ScanFormat("Heidelberg E2E", ("e2e",), "e2e:read_e2e", names_patient=True),
    ScanFormat("HEYEX XML", ("xml",), "heyex_xml:read_heyex_xml", names_patient=True),
    ScanFormat(
        "Topcon", ("fda", "fds"), "topcon:read_topcon", names_patient=True, stored_per_byte=3
    ),
    ScanFormat("Zeiss Cirrus", ("img",), "zeiss:read_cirrus", names_patient=True),
    ScanFormat("NIfTI", ("nii", "nii.gz"), "medical_images:read_nifti", stored_per_byte=1.5),
    ScanFormat(
        "MetaImage",
        ("mha", "mhd"),
        "medical_images:read_metaimage",
        stored_per_byte=1.5,
        extra=("SimpleITK", "metaimage"),
    ),
    ScanFormat("MATLAB", ("mat",), "matlab:read_matlab", always_oct=False, stored_per_byte=1.5),
    ScanFormat(
        "DICOM", ("", "dcm", "dicom"), "dicom:read_dicom", always_oct=False, names_patient=True
    ),
)
PICTURE = ScanFormat("picture", (), "pictures:read_picture", always_oct=False, stored_per_byte=3)
"""Any other listed file: a single B-scan, or a TIFF stack of them."""

_BY_SUFFIX = {suffix: entry for entry in FORMATS for suffix in entry.suffixes}

DICOM_SUFFIXES = frozenset(_BY_SUFFIX["dcm"].suffixes)
PIXEL_FILE_SUFFIXES = frozenset({"raw", "zraw"})
"""Of the file that holds the pixels for a MetaImage header."""
SCAN_SUFFIXES = frozenset(_BY_SUFFIX) - DICOM_SUFFIXES | PIXEL_FILE_SUFFIXES
"""Of files that are never photographs."""
SUFFIXES_WITH_PATIENT = frozenset(s for s, entry in _BY_SUFFIX.items() if entry.names_patient)
UNREAD_SCAN_SUFFIXES = frozenset({"oct", "sdb"})
"""Of scanners' formats that have no reader: Bioptigen's and Optovue's, and HEYEX's database."""


def format_of(suffix: str) -> ScanFormat:
    """The format of a listed file with this lower-case suffix."""
    return _BY_SUFFIX.get(suffix, PICTURE)
