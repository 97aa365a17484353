"""Reading Topcon's `.fda` and `.fds`: a sequence of named chunks.

The layouts are those that OCT-Converter documents, and a test compares the two readers. Its own
reader does not run on NumPy 2.3 or later.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date

import numpy as np

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.oct import pictures
from hpc_retina.ingest.oct.frames import (
    Frame,
    Reading,
    ScanFile,
    check_shape,
    clip_to_image,
    full_range,
    header_date,
    micrometres,
    stack_frames,
)

LINES = {
    b"MULTILAYERS_1": "ILM",
    b"MULTILAYERS_2": "NFL/GCL",
    b"MULTILAYERS_3": "GCL/IPL",
    b"MULTILAYERS_4": "IPL/INL",
    b"MULTILAYERS_8": "INL/OPL",
    b"MULTILAYERS_9": "ELM",
    b"MULTILAYERS_5": "ISM/ISE",
    b"MULTILAYERS_6": "OS/RPE",
    b"MULTILAYERS_7": "BM",
    b"MULTILAYERS_10": "CSI",
}
"""The scanner's names for its lines, top down."""

# Scan modes. In any other, it is not known what the field's size means.
_RASTER = 2
_RADIAL = 3
_CROSS = 4

_FILE_HEADER_BYTES = 15
_JPEG_HEADER = struct.Struct("<B8x3I4x")  # mode, columns, rows, scans
_RAW_HEADER = struct.Struct("<B2I4xI5x")  # the same
_LINE_HEADER = struct.Struct("<20s2x2I4x")  # name, columns, scans
_FIELD_OFFSETS = {b"@PARAM_SCAN_04": 12, b"@PARAM_SCAN_02": 21}
_DATE_OFFSETS = {b"@CAPTURE_INFO_02": 106, b"@CAPTURE_INFO": 1}

Chunks = Mapping[bytes, Sequence[memoryview]]


def read_topcon(file: ScanFile) -> Iterator[Reading]:
    """The file's one volume. It does not say whether a raster starts at the top or the bottom."""
    if not file.data.startswith(b"FOCT"):
        raise Unusable("it is not a Topcon file")
    chunks = _chunks(memoryview(file.data))
    mode, bscans = _bscans(chunks)
    scans, rows, columns = bscans.shape
    width_mm, height_mm, axial_um = _field(chunks)
    lateral_um = micrometres(width_mm / columns) if mode in (_RASTER, _RADIAL, _CROSS) else None
    between_um = micrometres(height_mm / scans) if mode == _RASTER else None
    lines = _lines(chunks, scans, rows, columns)
    frames = [
        Frame(
            bscan,
            micrometres(axial_um / 1000),
            lateral_um,
            lines={name: line[scan] for name, line in lines.items()},
        )
        for scan, bscan in enumerate(bscans)
    ]
    eye, scan_date = _capture(chunks)
    people = chunks.get(b"@PATIENT_INFO_02") or chunks.get(b"@PATIENT_INFO") or [memoryview(b"")]
    patient = bytes(people[0][:32]).partition(b"\0")[0].decode("latin-1").strip()
    (reading,) = stack_frames(frames, eye, patient, scan_date, between_um, list(LINES.values()))
    if mode == _RADIAL:
        reading = reading._replace(volume=replace(reading.volume, pattern="radial"))
    yield reading


def _chunks(data: memoryview) -> Chunks:
    """Each chunk is its name's length, its name, its size and its content. A 0 ends the file."""
    chunks = defaultdict(list)
    offset = _FILE_HEADER_BYTES
    while name_length := data[offset]:
        name, size = struct.unpack_from(f"<{name_length}sI", data, offset + 1)
        start = offset + 1 + name_length + 4
        offset = start + size
        chunks[name].append(data[start:offset])
    return dict(chunks)


def _bscans(chunks: Chunks) -> tuple[int, np.ndarray]:
    """The scan mode, and the pixels."""
    if b"@IMG_JPEG" in chunks:
        chunk = chunks[b"@IMG_JPEG"][0]
        mode, columns, rows, scans = _JPEG_HEADER.unpack_from(chunk)
        check_shape(scans, rows, columns)
        offset = _JPEG_HEADER.size
        bscans = []
        for _ in range(scans):
            (size,) = struct.unpack_from("<I", chunk, offset)
            picture = bytes(chunk[offset + 4 : offset + 4 + size])
            bscans.append(pictures.grey(next(pictures.pages(picture))))
            if bscans[-1].shape != (rows, columns):
                raise Unusable("one of its B-scans does not have the size that its header states")
            offset += 4 + size
        return mode, pictures.stack_pictures(bscans)
    if not (raw := chunks.get(b"@IMG_SCAN_03") or chunks.get(b"@IMG_MOT_COMP_03")):
        raise Unusable("it holds no B-scans in a layout that is known")
    mode, columns, rows, scans = _RAW_HEADER.unpack_from(raw[0])
    check_shape(scans, rows, columns)
    pixels = np.frombuffer(raw[0], "<u2", scans * rows * columns, _RAW_HEADER.size)
    return mode, full_range(pixels.reshape(scans, rows, columns))


def _field(chunks: Chunks) -> tuple[float, ...]:
    """The field's width and height in millimetres and the axial spacing in micrometres, or 0."""
    for name, offset in _FIELD_OFFSETS.items():
        if name in chunks:
            return struct.unpack_from("<3d", chunks[name][0], offset)
    return 0, 0, 0


def _capture(chunks: Chunks) -> tuple[str, date | None]:
    """The eye and the date."""
    for name, offset in _DATE_OFFSETS.items():
        if name in chunks:
            eye = {0: "right", 1: "left"}.get(chunks[name][0][0], "")
            return eye, header_date(*struct.unpack_from("<3H", chunks[name][0], offset))
    return "", None


def _lines(chunks: Chunks, scans: int, rows: int, columns: int) -> dict[str, np.ndarray]:
    """The file counts their rows from the bottom, and lists their B-scans from the last."""
    lines = {}
    for chunk in chunks.get(b"@CONTOUR_INFO", ()):
        name, *size = _LINE_HEADER.unpack_from(chunk)
        name = name.partition(b"\0")[0]
        if name in LINES and size == [columns, scans]:
            heights = np.frombuffer(chunk, "<u2", scans * columns, _LINE_HEADER.size)
            heights = heights.reshape(scans, columns)[::-1].astype(np.float32)
            lines[LINES[name]] = clip_to_image(rows - heights, rows)
    return lines
