"""Reading DICOM's Ophthalmic Tomography images (modality OPT)."""

import io
from collections.abc import Iterator
from datetime import date
from typing import Any

import numpy as np
import pydicom

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.decoding import decoding_errors
from hpc_retina.ingest.oct.frames import (
    Frame,
    Reading,
    ScanFile,
    check_shape,
    full_range,
    header_date,
    micrometres,
    stack_frames,
)
from hpc_retina.ingest.oct.geometry import is_circle, line_path

_MIN_AXIAL_COSINE = 0.9
"""How nearly a frame's columns must point into the eye for its position to be used."""


def is_oct(data: bytes) -> bool:
    """Whether a DICOM file holds an OCT scan, judged from its header alone."""
    header = pydicom.dcmread(io.BytesIO(data), stop_before_pixels=True)
    return bool(header.get("Modality") == "OPT")


def read_dicom(file: ScanFile) -> Iterator[Reading]:
    """The frames of one file, as one volume or as several."""
    if file.data[128:132] != b"DICM":
        raise Unusable("it is not a DICOM file")
    header = pydicom.dcmread(io.BytesIO(file.data))
    if header.get("Modality") != "OPT":
        raise Unusable("it is a DICOM file, but not of an OCT scan")
    if "PixelData" not in header:
        raise Unusable("it is a DICOM file without a picture, or is cut short")
    if header.get("SamplesPerPixel", 1) != 1:
        raise Unusable("its B-scans are in false colour")
    if header.get("BurnedInAnnotation") == "YES":
        raise Unusable("its header says that its pixels show who the patient is: export it without")
    shape = int(header.get("NumberOfFrames") or 1), header.Rows, header.Columns
    check_shape(*shape)
    syntax = header.file_meta.TransferSyntaxUID.name
    with decoding_errors(f"its DICOM pixels ({syntax}) are cut short, damaged or have no decoder"):
        pixels, white = header.pixel_array.reshape(shape), 2**header.BitsStored - 1
    if header.PhotometricInterpretation == "MONOCHROME1":
        pixels = white - pixels
    bscans = full_range(pixels, white if header.BitsStored < 16 else None)
    converted = _is_from_converter(header)
    frames = [_frame(header, number, bscan, converted) for number, bscan in enumerate(bscans)]
    side = (
        header.get("ImageLaterality")
        or header.get("Laterality")
        or _group(header, 0, "FrameAnatomySequence").get("FrameLaterality")
    )
    between_mm = _group(header, 0, "PixelMeasuresSequence").get("SpacingBetweenSlices")
    between_um = micrometres(between_mm or header.get("SpacingBetweenSlices"))
    eye = {"L": "left", "R": "right"}.get(str(side), "")
    patient = str(header.get("PatientID") or "").strip()
    yield from stack_frames(frames, eye, patient, _scan_date(header), between_um)


def _scan_date(header: Any) -> date | None:
    """ContentDate is not used, because converters write the day of the conversion there."""
    for name in ("AcquisitionDateTime", "AcquisitionDate", "StudyDate"):
        text = str(header.get(name) or "")
        if day := header_date(text[:4], text[4:6], text[6:8]):
            return day
    return None


def _is_from_converter(header: Any) -> bool:
    """Converters count the frames up from the origin, whichever way the scanner went."""
    corner = _group(header, 0, "PlanePositionSequence").get("ImagePositionPatient")
    return bool(corner) and not any(map(float, corner))


def _group(header: Any, frame: int, name: str) -> Any:
    """A functional group: the frame's own, else the shared one, else the top level."""
    per_frame = header.get("PerFrameFunctionalGroupsSequence") or ()
    shared = header.get("SharedFunctionalGroupsSequence") or ()
    for groups in (*per_frame[frame : frame + 1], *shared):
        if groups.get(name):
            return groups.get(name)[0]
    return header


def _frame(header: Any, number: int, bscan: np.ndarray, converted: bool) -> Frame:
    spacing = _group(header, number, "PixelMeasuresSequence").get("PixelSpacing")
    axial_um, lateral_um = map(micrometres, spacing or header.get("PixelSpacing") or (0, 0))
    if converted and axial_um and lateral_um and axial_um >= lateral_um:
        axial_um = lateral_um = None  # converters write one made-up value twice, or swap the two
    columns = bscan.shape[1]
    location = _group(header, number, "OphthalmicFrameLocationSequence")
    if location.get("OphthalmicImageOrientation") == "TRANSVERSE":
        raise Unusable("it holds en face images, not B-scans")
    points = np.reshape(location.get("ReferenceCoordinates") or (), (-1, 2))[:, ::-1].astype(float)
    if len(points) == 2:
        # Some devices round the ends to whole pixels of the fundus image.
        resolution = 0 if (points % 1).any() else 1
        path = line_path(points[0], points[1], columns)
        return Frame(bscan, axial_um, lateral_um, path, path_resolution=resolution)
    if len(points) > 2:
        circular = is_circle(points)
        path = points if len(points) == columns and np.ptp(points, axis=0).any() else None
        return Frame(bscan, axial_um, lateral_um, path, circular)
    path = None if converted else _path_in_patient(header, number, lateral_um, columns)
    return Frame(bscan, axial_um, lateral_um, path)


def _path_in_patient(
    header: Any, number: int, lateral_um: float | None, columns: int
) -> np.ndarray | None:
    """DICOM's x points to the patient's left, which is right on the fundus, and its z upwards."""
    corner = _group(header, number, "PlanePositionSequence").get("ImagePositionPatient")
    axes = _group(header, number, "PlaneOrientationSequence").get("ImageOrientationPatient")
    if not (corner and axes and lateral_um) or abs(float(axes[4])) < _MIN_AXIAL_COSINE:
        return None
    start, along = (np.array([float(xyz[0]), -float(xyz[2])]) for xyz in (corner, axes))
    return line_path(1000 * start, 1000 * start + along * lateral_um * columns, columns)
