"""DICOM's Ophthalmic Tomography images (modality OPT)."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import pydicom

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.decoding import decoding_errors
from hpc_retina.ingest.oct.frames import (
    Frame,
    Reading,
    check_shape,
    full_range,
    gather,
    micrometres,
)
from hpc_retina.ingest.oct.geometry import is_circle, line_path

_ALONG_THE_EYE = 0.9


def is_oct(data: bytes) -> bool:
    header = pydicom.dcmread(io.BytesIO(data), stop_before_pixels=True)
    return bool(header.get("Modality") == "OPT")


def read_dicom(data: bytes) -> Iterator[Reading]:
    header = pydicom.dcmread(io.BytesIO(data))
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
    filled_in = _is_filled_in(header)
    frames = [_frame(header, number, bscan, filled_in) for number, bscan in enumerate(bscans)]
    side = (
        header.get("ImageLaterality")
        or header.get("Laterality")
        or _group(header, 0, "FrameAnatomySequence").get("FrameLaterality")
    )
    between_mm = _group(header, 0, "PixelMeasuresSequence").get("SpacingBetweenSlices")
    between_um = micrometres(between_mm or header.get("SpacingBetweenSlices"))
    eye = {"L": "left", "R": "right"}.get(str(side), "")
    yield from gather(frames, eye, str(header.get("PatientID") or "").strip(), between_um)


def _is_filled_in(header: Any) -> bool:
    """Converters count the frames up from the origin, whichever way the scanner went."""
    corner = _group(header, 0, "PlanePositionSequence").get("ImagePositionPatient")
    return bool(corner) and not any(map(float, corner))


def _group(header: Any, frame: int, name: str) -> Any:
    """A functional group: the frame's own, else the shared one, else the top level."""
    own = header.get("PerFrameFunctionalGroupsSequence") or ()
    for groups in (*own[frame : frame + 1], *(header.get("SharedFunctionalGroupsSequence") or ())):
        if groups.get(name):
            return groups.get(name)[0]
    return header


def _frame(header: Any, number: int, bscan: np.ndarray, filled_in: bool) -> Frame:
    spacing = _group(header, number, "PixelMeasuresSequence").get("PixelSpacing")
    axial_um, lateral_um = map(micrometres, spacing or header.get("PixelSpacing") or (0, 0))
    if filled_in and axial_um and lateral_um and axial_um >= lateral_um:
        axial_um = lateral_um = None  # they also write one made-up value twice, or swap the two
    columns = bscan.shape[1]
    location = _group(header, number, "OphthalmicFrameLocationSequence")
    if location.get("OphthalmicImageOrientation") == "TRANSVERSE":
        raise Unusable("it holds en face images, not B-scans")
    points = np.reshape(location.get("ReferenceCoordinates") or (), (-1, 2))[:, ::-1].astype(float)
    if len(points) == 2:
        return Frame(bscan, axial_um, lateral_um, line_path(points[0], points[1], columns))
    if len(points) > 2:
        circular = is_circle(points)
        path = points if len(points) == columns and np.ptp(points, axis=0).any() else None
        return Frame(bscan, axial_um, lateral_um, path, circular)
    path = None if filled_in else _path_in_patient(header, number, lateral_um, columns)
    return Frame(bscan, axial_um, lateral_um, path)


def _path_in_patient(
    header: Any, number: int, lateral_um: float | None, columns: int
) -> np.ndarray | None:
    """DICOM's x points to the patient's left, which is right on the fundus, and its z upwards."""
    corner = _group(header, number, "PlanePositionSequence").get("ImagePositionPatient")
    axes = _group(header, number, "PlaneOrientationSequence").get("ImageOrientationPatient")
    if not (corner and axes and lateral_um) or abs(float(axes[4])) < _ALONG_THE_EYE:
        return None
    start, along = (np.array([float(xyz[0]), -float(xyz[2])]) for xyz in (corner, axes))
    return line_path(1000 * start, 1000 * start + along * lateral_um * columns, columns)
