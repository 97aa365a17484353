"""Heidelberg's raw export, `.vol`.

Only the fields that are needed are decoded, so an odd name or date cannot spoil a scan.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.oct.frames import Frame, Reading, check_shape, gather, micrometres, within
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
_CIRCLE, _RASTERS, _RADIAL, _RADIAL_AND_CIRCLES = 2, (3, 4), 5, 6
_CLOSING_CIRCLES = 3


def _layout(size: int, **fields: tuple[int, str]) -> np.dtype:
    offsets, formats = zip(*fields.values(), strict=True)
    return np.dtype(
        {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": size}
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
    pattern=(96, "<i4"),
    scan_header=(100, "<u4"),
    record=(136, "<i4"),
    patient=(140, "S21"),
)
_SCAN = _layout(56, start=(16, "2<f8"), end=(32, "2<f8"), lines=(48, "<u4"), lines_at=(52, "<u4"))


def named_lines(numbered: Mapping[int, np.ndarray], rows: int) -> dict[str, np.ndarray]:
    """A missing point is the largest float or, from some converters, 0."""
    return {
        name: within(np.where(numbered[number] == 0, np.nan, numbered[number]), rows)
        for number, name in LINES.items()
        if number in numbered
    }


def read_vol(data: bytes) -> Iterator[Reading]:
    if len(data) < _HEADER.itemsize and data.startswith(b"HSF"):
        raise Unusable("it is cut short within its header")
    if len(data) < _HEADER.itemsize or not data.startswith((b"HSF-OCT", b"ep-v")):
        raise Unusable("it is not a Heidelberg raw OCT export")
    header = np.frombuffer(data, _HEADER, 1)[0]
    scans, rows, columns = (int(header[name]) for name in ("scans", "rows", "columns"))
    check_shape(scans, rows, columns)
    first = _HEADER.itemsize + int(header["fundus"][0]) * int(header["fundus"][1])
    size = int(header["scan_header"]) + 4 * rows * columns
    if len(data) < first + scans * size:
        whole = max(0, len(data) - first) // size
        raise Unusable(f"it is cut short: {whole} of its {scans} B-scans are whole")
    eye = {b"OD": "right", b"OS": "left"}.get(bytes(header["eye"]), "")
    pattern = int(header["pattern"])
    straight = {_CIRCLE: 0, _RADIAL_AND_CIRCLES: scans - _CLOSING_CIRCLES}.get(pattern, scans)
    frames = [_frame(data, first + at * size, header, eye, at >= straight) for at in range(scans)]
    between_um = micrometres(header["between_mm"]) if pattern in (0, *_RASTERS) else None
    patient = bytes(header["patient"]).partition(b"\0")[0].decode("latin-1").strip()
    if not patient and header["record"] > 0:
        patient = f"HEYEX record {header['record']}"
    for reading in gather(frames, eye, patient, between_um, list(LINES.values())):
        volume = reading.volume
        if volume.pattern == "circle":
            volume = replace(volume, order="TSNIT")
        elif pattern in (_RADIAL, _RADIAL_AND_CIRCLES):
            volume = replace(volume, pattern="radial")
        yield reading._replace(volume=volume)


def _frame(data: bytes, start: int, header: np.void, eye: str, circular: bool) -> Frame:
    rows, columns, skip = (int(header[name]) for name in ("rows", "columns", "scan_header"))
    own = np.frombuffer(data, _SCAN, 1, start)[0]
    count, offset = int(own["lines"]), int(own["lines_at"])
    if skip < _SCAN.itemsize or offset + 4 * count * columns > skip:
        raise Unusable("the header of one of its B-scans is damaged")
    lines = np.frombuffer(data, "<f4", count * columns, start + offset).reshape(count, columns)
    raw = np.frombuffer(data, "<f4", rows * columns, start + skip).reshape(rows, columns)
    ends = own["start"], own["end"]  # a circle's end is its centre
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
