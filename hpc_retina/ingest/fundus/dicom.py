"""Decoding a DICOM fundus photograph, also where its header misdescribes the pixels."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.decoding import (
    Photograph,
    check_size,
    decoding_errors,
    eight_bit,
    white_level,
)

_REPORT_MODALITIES = ("DOC", "SR", "OPV", "OPM")
"""Documents, structured reports, visual fields and thickness maps."""
_REPORT_CONVERSIONS = ("SD", "DRW")
"""Scanned documents and drawings."""
_REPORT_IMAGE_TYPES = ("REPORT", "SCREEN SAVE", "SCREENSHOT", "PRINT")


def is_dicom(data: bytes) -> bool:
    return data[128:132] == b"DICM"


def decode_dicom(data: bytes) -> Photograph:
    import pydicom

    with decoding_errors("it is a damaged DICOM file"):
        header = pydicom.dcmread(io.BytesIO(data))
        _check_is_photograph(header)
        syntax = header.file_meta.TransferSyntaxUID
        patient = str(header.get("PatientID") or "").strip()
        eye = _text(header, "ImageLaterality") or _text(header, "Laterality")
    with decoding_errors(f"its DICOM pixels ({syntax.name}) are damaged or have no decoder"):
        image = _decode_pixels(header)
    laterality = {"L": "left", "R": "right"}.get(eye, "")
    return Photograph(image, header_patient=patient, laterality=laterality)


def _text(header: Any, keyword: str) -> str:
    return str(header.get(keyword) or "").strip().upper()


def _check_is_photograph(header: Any) -> None:
    if (
        _text(header, "Modality") in _REPORT_MODALITIES
        or _text(header, "ConversionType") in _REPORT_CONVERSIONS
        or any(word in _text(header, "ImageType") for word in _REPORT_IMAGE_TYPES)
    ):
        raise Unusable("it is a report page, not a photograph")
    if "PixelData" not in header:
        raise Unusable("it is a DICOM file without a picture, or is cut short")
    if _text(header, "Modality") == "OPT" or int(header.get("NumberOfFrames") or 1) > 1:
        raise Unusable(
            "it is an OCT scan or a series of frames, not one photograph (see --modality)"
        )
    if _text(header, "BurnedInAnnotation").startswith("Y"):
        raise Unusable("its header says that burnt-in text identifies the patient")
    check_size(header.Columns, header.Rows)


def _decode_pixels(header: Any) -> Image.Image:
    from pydicom.pixels import apply_color_lut, convert_color_space, get_decoder
    from pydicom.uid import RLELossless

    syntax = header.file_meta.TransferSyntaxUID
    if syntax.is_compressed and syntax != RLELossless and header.SamplesPerPixel == 3:
        header.PlanarConfiguration = 0  # a JPEG stream has its own order, whatever the header says
    samples, facts = get_decoder(syntax).as_array(header, raw=True)
    colours = str(facts["photometric_interpretation"])
    if colours == "PALETTE COLOR":
        return eight_bit(apply_color_lut(samples, header)[..., :3])
    if samples.ndim == 3 and samples.dtype == np.uint8 and _is_ycbcr(samples, colours):
        samples = convert_color_space(samples, "YBR_FULL", "RGB")
    image = eight_bit(samples, _white(header, samples))
    return ImageOps.invert(image) if colours == "MONOCHROME1" else image


def _is_ycbcr(samples: np.ndarray, stated: str) -> bool:
    """Whether 8-bit samples are luma and chroma. Converters often leave the wrong tag.

    Chroma stays near 128 even where a picture is black, while every RGB photograph of a retina
    has pixels with little blue.
    """
    lowest = np.quantile(samples[::4, ::4].reshape(-1, 3), 0.02, axis=0)
    if lowest[2] < 32:
        return False
    return stated.startswith("YBR_FULL") or bool(lowest[1] > 32 and lowest[2] > max(80, lowest[0]))


def _white(header: Any, samples: np.ndarray) -> float:
    """The value of white. A header that says 16 bits often stands for 10, 12 or 14."""
    if header.BitsStored < 16:
        return float(2**header.BitsStored - 1)
    if header.get("WindowCenter") and header.get("WindowWidth"):
        centre, width = (float(np.ravel(v)[0]) for v in (header.WindowCenter, header.WindowWidth))
        if (top := centre + width / 2 - 1) >= np.quantile(samples, 0.99):
            return min(top, white_level(samples))
    return white_level(samples)
