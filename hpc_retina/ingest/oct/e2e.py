"""Reading Heidelberg's E2E, a database of patients, visits and series, with eyepy's layouts.

eyepy's own reader passes over circles, and over a series that it cannot read, without a word.
Positions are in degrees, so the file has no lateral spacing.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from eyepy.io.he import e2e_format as layouts

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.decoding import decoding_errors
from hpc_retina.ingest.oct.frames import (
    Frame,
    Reading,
    ScanFile,
    SkippedSeries,
    check_shape,
    header_date,
    micrometres,
    stack_frames,
)
from hpc_retina.ingest.oct.geometry import circle_path, line_path
from hpc_retina.ingest.oct.heidelberg import LINES, named_lines
from hpc_retina.store.bscans import from_raw

# Types of record.
_PATIENT = 9
_EYE = 11
_BSCAN_HEADER = 10004
_LINE = 10019
_IMAGE = 0x40000000

_BSCAN_IMAGE_TYPE = 0x02200201
_CIRCLE_PATTERN = 2
_IMAGE_HEADER = struct.Struct("<5I")
_PREFIX, _PREFIX_BYTES = b"E2EMultipleVolumeFile", 64
"""Some exports begin with this, and count their offsets from after it."""

Key = tuple[int, ...]
"""Patient, visit, series and slice, as far as they apply."""
Records = Mapping[int, Sequence[memoryview]]
"""The contents of a patient's, series' or slice's records, by type."""


def read_e2e(file: ScanFile) -> Iterator[Reading | SkippedSeries]:
    """The volumes of every series. One that is incomplete or damaged is skipped by itself."""
    data = memoryview(file.data)[_PREFIX_BYTES if file.data.startswith(_PREFIX) else 0 :]
    if data[:4] != b"CMDb":
        raise Unusable("it is not a Heidelberg E2E file")
    index = _index(data)
    series: dict[Key, list[Records]] = defaultdict(list)
    for key in sorted(index):
        if len(key) == 4 and (_BSCAN_HEADER in index[key] or _bscan_images(index[key])):
            series[key[:3]].append(index[key])
    if not series:
        raise Unusable("it holds no OCT scan")
    for key, slices in series.items():
        sides = {bytes(record[14:15]) for record in index.get(key, {}).get(_EYE, ())}
        eye = {b"R": "right", b"L": "left"}.get(b"".join(sides), "")
        people = index.get(key[:1], {}).get(_PATIENT, ())
        patient = layouts.type9_format.parse(people[0]).patient_id.strip() if people else ""
        try:
            with decoding_errors("the series is damaged"):
                readings = _read_series(slices, eye, patient)
        except Unusable as reason:
            yield SkippedSeries(str(reason))
        else:
            yield from readings


def _read_series(slices: Sequence[Records], eye: str, patient: str) -> list[Reading]:
    if any(_BSCAN_HEADER not in records or len(_bscan_images(records)) != 1 for records in slices):
        raise Unusable("a B-scan of the series lacks its pixels or its header")
    headers = [layouts.type10004_format.parse(records[_BSCAN_HEADER][0]) for records in slices]
    if len(slices) < (planned := max(header.n_bscans for header in headers)):
        raise Unusable(f"the series was aborted after {len(slices)} of its {planned} B-scans")
    check_shape(len(slices), headers[0].size_y, headers[0].size_x)
    frames = [_frame(*bscan, eye) for bscan in zip(slices, headers, strict=True)]
    scan_date = header_date(*headers[0].acquisitionTime[:10].split("-"))
    readings = stack_frames(frames, eye, patient, scan_date, line_names=list(LINES.values()))
    return [reading._replace(pitch_in_degrees=True) for reading in readings]


def _index(data: memoryview) -> dict[Key, Records]:
    """All records, from the file's chain of directories, where each points to the one before."""
    header_layout, entry_layout = layouts.header_format, layouts.folderheader_format
    header_size, entry_size = header_layout.sizeof(), entry_layout.sizeof()
    prefix_size = layouts.containerheader_format.sizeof()
    main = header_layout.parse(_slice(data, layouts.version_format.sizeof(), header_size))
    index: dict[Key, dict[int, list[memoryview]]] = defaultdict(lambda: defaultdict(list))
    offset = main.current or main.prev
    visited = set()
    while offset and offset not in visited:
        visited.add(offset)
        directory = header_layout.parse(_slice(data, offset, header_size))
        entries = _slice(data, offset + header_size, directory.num_entries * entry_size)
        for start in range(0, len(entries), entry_size):
            entry = entry_layout.parse(entries[start : start + entry_size])
            if entry.start > entry.pos:  # the others are unused
                ids = entry.patient_id, entry.study_id, entry.series_id, entry.slice_id
                key = ids[: ids.index(-1)] if -1 in ids else ids
                content = _slice(data, entry.start + prefix_size, entry.size)
                index[key][int(entry.type)].append(content)
        offset = directory.prev
    return {key: dict(records) for key, records in index.items()}


def _slice(data: memoryview, start: int, size: int) -> memoryview:
    if start + size > len(data):
        raise Unusable("it is cut short")
    return data[start : start + size]


def _bscan_images(records: Records) -> list[memoryview]:
    images = records.get(_IMAGE, ())
    return [image for image in images if _IMAGE_HEADER.unpack_from(image)[1] == _BSCAN_IMAGE_TYPE]


@cache
def _grey_of_code() -> np.ndarray:
    """A look-up table. A code is a float with a 6-bit exponent; all ones mark a missing value."""
    codes = np.arange(2**16)
    raw = (1 + (codes & 1023) / 1024) * 2.0 ** ((codes >> 10) - 63)
    raw[-1] = np.inf
    return from_raw(raw)


def _frame(records: Records, header: Any, eye: str) -> Frame:
    (image,) = _bscan_images(records)
    rows, columns = _IMAGE_HEADER.unpack_from(image)[3:]
    codes = np.frombuffer(image, "<u2", rows * columns, _IMAGE_HEADER.size)
    lines = {}
    for record in records.get(_LINE, ()):
        _, number, _, width = struct.unpack_from("<4I", record)
        if width == columns:  # the points come last, after a header whose length varies
            lines[number] = np.frombuffer(record[-4 * width :], "<f4")
    start = np.array([header.start_x, header.start_y])
    if circular := header.scan_pattern == _CIRCLE_PATTERN:
        path = circle_path(start, np.array([header.center_x, header.center_y]), columns, eye)
    else:
        path = line_path(start, np.array([header.end_x, header.end_y]), columns)
    pixels = _grey_of_code()[codes.reshape(rows, columns)]
    axial_um = micrometres(header.scale_y)
    return Frame(pixels, axial_um, None, path, circular, named_lines(lines, rows))
