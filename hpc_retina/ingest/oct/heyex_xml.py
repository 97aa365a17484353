"""Reading HEYEX's XML export: one XML file, and beside it a picture for each B-scan.

eyepy's reader takes every export for one raster in a folder on disk. An export can also hold
circles and several series, and lie in an archive.
"""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, fromstring

import numpy as np

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.decoding import decoding_errors
from hpc_retina.ingest.oct import pictures
from hpc_retina.ingest.oct.frames import (
    Frame,
    Reading,
    ScanFile,
    SkippedSeries,
    check_shape,
    full_range,
    header_date,
    micrometres,
    stack_frames,
)
from hpc_retina.ingest.oct.geometry import circle_path, line_path
from hpc_retina.ingest.oct.heidelberg import LINES, named_lines
from hpc_retina.ingest.oct.listing import file_name
from hpc_retina.ingest.sources import fold

_CONTEXT = "OphthalmicAcquisitionContext"
_LINE_NUMBERS = {
    "ILM": 0,
    "BM": 1,
    "RNFL": 2,
    "NFL": 2,
    "GCL": 3,
    "IPL": 4,
    "INL": 5,
    "OPL": 6,
    "ELM": 8,
    "PR1": 14,
    "PR2": 15,
    "RPE": 16,
}
"""The numbers that `.vol` and E2E files give these lines. A layer's name means its lower edge."""


def read_heyex_xml(file: ScanFile) -> Iterator[Reading | SkippedSeries]:
    """The volumes of every OCT series. One that lacks a picture is skipped by itself."""
    root = fromstring(file.data.decode("utf-8-sig", errors="replace"))
    for patient in root.iter("Patient"):
        for study in patient.iter("Study"):
            for series in study.iter("Series"):
                try:
                    with decoding_errors("the series is damaged"):
                        readings = _read_series(file, patient, study, series)
                except Unusable as reason:
                    yield SkippedSeries(str(reason))
                else:
                    yield from readings


def _read_series(
    file: ScanFile, patient: Element, study: Element, series: Element
) -> list[Reading]:
    images = [image for image in series.findall("Image") if _is_bscan(image)]
    if not images:
        return []
    rows, columns = (int(_text(images[0], f"{_CONTEXT}/{side}")) for side in ("Height", "Width"))
    check_shape(len(images), rows, columns)
    eye = {"R": "right", "L": "left"}.get(_text(series, "Laterality"), "")
    record = _text(patient, "ID")
    patient_id = _text(patient, "PatientID") or (f"HEYEX record {record}" if record else "")
    day = header_date(*(_text(study, f"StudyDate/Date/{n}") for n in ("Year", "Month", "Day")))
    frames = [_frame(file, image, eye) for image in images]
    return list(stack_frames(frames, eye, patient_id, day, line_names=list(LINES.values())))


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _is_bscan(image: Element) -> bool:
    return _text(image, "ImageType/Type") == "OCT" or _point(image, "Start") is not None


def _point(image: Element, name: str) -> np.ndarray | None:
    """A point on the fundus image, in millimetres."""
    x, y = (_text(image, f"{_CONTEXT}/{name}/Coord/{axis}") for axis in "XY")
    return np.array([float(x), float(y)]) if x and y else None


def _pixels(file: ScanFile, image: Element) -> np.ndarray:
    name = file_name(_text(image, "ImageData/ExamURL"))
    if fold(name) not in file.companions:
        raise Unusable(f"the picture {name} of one of its B-scans is missing")
    with decoding_errors(f"its picture {name} is damaged or cut short"):
        pixels = pictures.grey(next(pictures.pages(file.companions[fold(name)])))
    stated = tuple(int(_text(image, f"{_CONTEXT}/{side}")) for side in ("Height", "Width"))
    if pixels.shape != stated:
        raise Unusable(f"its picture {name} does not have the size that the XML file states")
    return full_range(pixels[None], 65535 if pixels.dtype == np.uint16 else None)[0]


def _frame(file: ScanFile, image: Element, eye: str) -> Frame:
    pixels = _pixels(file, image)
    rows, columns = pixels.shape
    start, end, centre = (_point(image, name) for name in ("Start", "End", "Center"))
    path = None
    if start is not None and centre is not None:
        clockwise = {"CW": True, "CCW": False}.get(_text(image, f"{_CONTEXT}/Direction").upper())
        path = circle_path(start, centre, columns, eye, clockwise)
    elif start is not None and end is not None:
        path = line_path(start, end, columns)
    lines = {}
    for line in image.iter("SegLine"):
        points = np.array(_text(line, "Array").split(), float)
        if _text(line, "Name") in _LINE_NUMBERS and len(points) == columns:
            lines[_LINE_NUMBERS[_text(line, "Name")]] = points
    axial_um, lateral_um = (
        micrometres(float(_text(image, f"{_CONTEXT}/{name}") or 0)) for name in ("ScaleY", "ScaleX")
    )
    return Frame(pixels, axial_um, lateral_um, path, centre is not None, named_lines(lines, rows))
