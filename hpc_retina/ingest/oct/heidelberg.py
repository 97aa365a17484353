"""Reading Heidelberg's raw export, `.vol`.

Only the fields that are needed are decoded, so an odd name or date cannot spoil a scan.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date, timedelta

import numpy as np

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.oct.frames import (
    Frame,
    Reading,
    ScanFile,
    check_shape,
    clip_to_image,
    header_date,
    micrometres,
    stack_frames,
)
from hpc_retina.ingest.oct.geometry import circle_path, column_step, line_path
from hpc_retina.store.bscans import from_raw

LINES = {
    0: "ILM",
    2: "NFL/GCL",
    3: "GCL/IPL",
    4: "IPL/INL",
    5: "INL/OPL",
    6: "OPL/ONL",
    8: "ELM",
    14: "PR1",
    15: "PR2",
    16: "RPE",
    1: "BM",
}
"""The scanner's numbers for its lines, top down."""

# The header's codes for scan patterns.
_UNKNOWN_PATTERN = 0
_CIRCLE = 2
_RASTERS = (3, 4)
_RADIAL = 5
_RADIAL_AND_CIRCLES = 6

_CIRCLES_AFTER_RADIAL = 3
_TICKS_PER_DAY = 24 * 3600 * 10**7


def _layout(length: int, **fields: tuple[int, str]) -> np.dtype:
    """A record of `length` bytes, from each field's offset and type."""
    offsets, formats = zip(*fields.values(), strict=True)
    return np.dtype(
        {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": length}
    )


_HEADER = _layout(
    2048,
    columns=(12, "<u4"),
    scans=(16, "<u4"),
    rows=(20, "<u4"),
    lateral_mm=(24, "<f8"),
    between_mm=(32, "<f8"),
    axial_mm=(40, "<f8"),
    fundus=(48, "2<u4"),
    eye=(84, "S2"),
    exam_time=(88, "<u8"),
    pattern=(96, "<i4"),
    scan_header=(100, "<u4"),
    record=(136, "<i4"),
    patient=(140, "S21"),
)
_SCAN = _layout(
    56,
    size=(12, "<u4"),
    start=(16, "2<f8"),
    end=(32, "2<f8"),
    lines=(48, "<u4"),
    lines_at=(52, "<u4"),
)


def named_lines(numbered: Mapping[int, np.ndarray], rows: int) -> dict[str, np.ndarray]:
    """The scanner's lines by name. It marks a missing point with a huge value, or with 0."""
    return {
        name: clip_to_image(np.where(numbered[number] == 0, np.nan, numbered[number]), rows)
        for number, name in LINES.items()
        if number in numbered
    }


def date_from_ticks(ticks: int) -> date | None:
    """The day of a Windows file time, which counts tenths of a microsecond from 1601."""
    days = ticks // _TICKS_PER_DAY
    if days > (date.max - date(1601, 1, 1)).days:
        return None
    return header_date(*(date(1601, 1, 1) + timedelta(days)).timetuple()[:3])


def read_vol(file: ScanFile) -> Iterator[Reading]:
    """One volume, or a radial scan and its three circles."""
    data = file.data
    if len(data) < _HEADER.itemsize and data.startswith(b"HSF"):
        raise Unusable("it is cut short within its header")
    if len(data) < _HEADER.itemsize or not data.startswith((b"HSF-OCT", b"ep-v")):
        raise Unusable("it is not a Heidelberg raw OCT export")
    header = np.frombuffer(data, _HEADER, 1)[0]
    scans, rows, columns = (int(header[name]) for name in ("scans", "rows", "columns"))
    check_shape(scans, rows, columns)
    first = _HEADER.itemsize + int(header["fundus"][0]) * int(header["fundus"][1])
    header_size = _scan_header_size(data, first, header)
    size = header_size + 4 * rows * columns
    if len(data) < first + scans * size:
        whole = max(0, len(data) - first) // size
        raise Unusable(f"it is cut short: {whole} of its {scans} B-scans are whole")
    eye = {b"OD": "right", b"OS": "left"}.get(bytes(header["eye"]), "")
    pattern = int(header["pattern"])
    straight = {_CIRCLE: 0, _RADIAL_AND_CIRCLES: scans - _CIRCLES_AFTER_RADIAL}.get(pattern, scans)
    frames = [
        _frame(data, first + scan * size, header_size, header, eye, circular=scan >= straight)
        for scan in range(scans)
    ]
    between_um = (
        micrometres(header["between_mm"]) if pattern in (_UNKNOWN_PATTERN, *_RASTERS) else None
    )
    patient = bytes(header["patient"]).partition(b"\0")[0].decode("latin-1").strip()
    if not patient and header["record"] > 0:
        patient = f"HEYEX record {header['record']}"
    scan_date = date_from_ticks(int(header["exam_time"]))
    for reading in stack_frames(frames, eye, patient, scan_date, between_um, list(LINES.values())):
        volume = reading.volume
        if volume.pattern == "circle":
            volume = replace(volume, order="TSNIT")
        elif pattern in (_RADIAL, _RADIAL_AND_CIRCLES):
            volume = replace(volume, pattern="radial")
        yield reading._replace(volume=volume)


def _scan_header_size(data: bytes, first: int, header: np.void) -> int:
    """The first B-scan's own figure, since some writers leave a default in the file's header."""
    if len(data) < first + _SCAN.itemsize:
        return int(header["scan_header"])
    return int(np.frombuffer(data, _SCAN, 1, first)[0]["size"] or header["scan_header"])


def _frame(
    data: bytes, start: int, header_size: int, header: np.void, eye: str, circular: bool
) -> Frame:
    rows, columns = int(header["rows"]), int(header["columns"])
    scan = np.frombuffer(data, _SCAN, 1, start)[0]
    count, offset = int(scan["lines"]), int(scan["lines_at"])
    fits = max(_SCAN.itemsize, offset + 4 * count * columns) <= header_size
    if not fits or scan["size"] not in (0, header_size):
        raise Unusable("the header of one of its B-scans is damaged")
    lines = np.frombuffer(data, "<f4", count * columns, start + offset).reshape(count, columns)
    raw = np.frombuffer(data, "<f4", rows * columns, start + header_size).reshape(rows, columns)
    ends = scan["start"], scan["end"]  # a circle's end is its centre
    path = circle_path(*ends, columns, eye) if circular else line_path(*ends, columns)
    lateral_mm = header["lateral_mm"]
    if header["pattern"] == _RADIAL_AND_CIRCLES:  # one spacing cannot hold for them all
        lateral_mm = None if path is None else column_step(path[None])
    return Frame(
        from_raw(raw),
        micrometres(header["axial_mm"]),
        micrometres(lateral_mm),
        path,
        circular,
        named_lines(dict(enumerate(lines)), rows),
    )
