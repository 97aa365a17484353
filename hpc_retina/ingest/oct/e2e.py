"""Heidelberg's E2E, a database of patients, visits and series, through eyepy's layouts.

eyepy's own reader passes over a series that it cannot read, and over circles. Here a file is read
whole or not at all. Positions are in degrees, so the file has no lateral spacing.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from eyepy.io.he import e2e_format as layouts

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.oct.frames import Frame, Reading, check_shape, gather, micrometres
from hpc_retina.ingest.oct.geometry import circle_path, line_path
from hpc_retina.ingest.oct.heidelberg import LINES, named_lines
from hpc_retina.store.bscans import from_raw

_PATIENT, _EYE, _PLACE, _LINE, _IMAGE = 9, 11, 10004, 10019, 0x40000000
_BSCAN_IMAGE, _CIRCLE = 0x02200201, 2
_IMAGE_HEADER = struct.Struct("<5I")
_CUT_SHORT = "it is cut short"

Key = tuple[int, ...]
"""Patient, visit, series and slice, as far as they apply."""
Records = Mapping[int, Sequence[memoryview]]
"""The contents of a patient's, series' or slice's records, by type."""


def read_e2e(data: bytes) -> Iterator[Reading]:
    if not data.startswith(b"CMDb"):
        raise Unusable("it is not a Heidelberg E2E file")
    index = _index(memoryview(data))
    series: dict[Key, list[Records]] = defaultdict(list)
    for key in sorted(index):
        if len(key) == 4 and (_PLACE in index[key] or _bscans(index[key])):
            series[key[:3]].append(index[key])
    if not series:
        raise Unusable("it holds no OCT scan")
    # Before any is stored, so that a file is never half in a set.
    places = {key: _places(slices) for key, slices in series.items()}
    for key, slices in series.items():
        sides = {bytes(record[14:15]) for record in index.get(key, {}).get(_EYE, ())}
        eye = {b"R": "right", b"L": "left"}.get(b"".join(sides), "")
        frames = [_frame(own, place, eye) for own, place in zip(slices, places[key], strict=True)]
        people = index.get(key[:1], {}).get(_PATIENT, ())
        patient = layouts.type9_format.parse(people[0]).patient_id.strip() if people else ""
        yield from gather(frames, eye, patient, line_names=list(LINES.values()))


def _index(data: memoryview) -> dict[Key, Records]:
    """Each directory points to the one before it."""
    header, entry = layouts.header_format, layouts.folderheader_format
    prefix = layouts.containerheader_format.sizeof()
    main = header.parse(_slice(data, layouts.version_format.sizeof(), header.sizeof()))
    index: dict[Key, dict[int, list[memoryview]]] = defaultdict(lambda: defaultdict(list))
    place, visited = main.current or main.prev, set()
    while place and place not in visited:
        visited.add(place)
        directory = header.parse(_slice(data, place, header.sizeof()))
        entries = _slice(data, place + header.sizeof(), directory.num_entries * entry.sizeof())
        for start in range(0, len(entries), entry.sizeof()):
            one = entry.parse(entries[start : start + entry.sizeof()])
            if one.start > one.pos:  # the rest are unused
                ids = one.patient_id, one.study_id, one.series_id, one.slice_id
                key = ids[: ids.index(-1)] if -1 in ids else ids
                index[key][int(one.type)].append(_slice(data, one.start + prefix, one.size))
        place = directory.prev
    return {key: dict(records) for key, records in index.items()}


def _slice(data: memoryview, start: int, size: int) -> memoryview:
    if start + size > len(data):
        raise Unusable(_CUT_SHORT)
    return data[start : start + size]


def _bscans(records: Records) -> list[memoryview]:
    return [
        one for one in records.get(_IMAGE, ()) if _IMAGE_HEADER.unpack_from(one)[1] == _BSCAN_IMAGE
    ]


def _places(slices: Sequence[Records]) -> list[Any]:
    if any(_PLACE not in own or len(_bscans(own)) != 1 for own in slices):
        raise Unusable("one of its B-scans lacks its pixels or its description")
    places = [layouts.type10004_format.parse(own[_PLACE][0]) for own in slices]
    if len(slices) < (stated := max(place.n_bscans for place in places)):
        raise Unusable(f"one of its series holds {len(slices)} of its {stated} B-scans")
    check_shape(len(slices), places[0].size_y, places[0].size_x)
    return places


@cache
def _shades() -> np.ndarray:
    """A pixel is an unsigned float, of 6 bits of exponent and 10 of mantissa, or all ones."""
    codes = np.arange(2**16)
    raw = (1 + (codes & 1023) / 1024) * 2.0 ** ((codes >> 10) - 63)
    raw[-1] = np.inf
    return from_raw(raw)


def _frame(records: Records, place: Any, eye: str) -> Frame:
    (image,) = _bscans(records)
    rows, columns = _IMAGE_HEADER.unpack_from(image)[3:]
    codes = np.frombuffer(image, "<u2", rows * columns, _IMAGE_HEADER.size)
    lines = {}
    for record in records.get(_LINE, ()):
        _, number, _, width = struct.unpack_from("<4I", record)
        if width == columns:  # the points come last, after a header whose length varies
            lines[number] = np.frombuffer(record[-4 * width :], "<f4")
    start = np.array([place.start_x, place.start_y])
    if circular := place.scan_pattern == _CIRCLE:
        path = circle_path(start, np.array([place.center_x, place.center_y]), columns, eye)
    else:
        path = line_path(start, np.array([place.end_x, place.end_y]), columns)
    pixels = _shades()[codes.reshape(rows, columns)]
    return Frame(pixels, micrometres(place.scale_y), None, path, circular, named_lines(lines, rows))
