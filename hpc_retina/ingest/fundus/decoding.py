"""From a file's bytes to an upright 8-bit RGB photograph."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from hpc_retina.ingest.archives import Unusable

MAX_PIXELS = 80_000_000
MIN_SIDE = 16

# Not every format that Pillow knows: it would hand PostScript named .png to Ghostscript.
_FORMATS = ("JPEG", "PNG", "TIFF", "PPM", "BMP", "GIF", "WEBP", "JPEG2000")
_DEPTHS = (8, 12, 16)


@dataclass(frozen=True)
class Photograph:
    image: Image.Image
    reduced: bool = False
    """Whether the file holds more pixels than were decoded."""
    header_patient: str = ""
    """Never to be stored or printed as it is."""
    laterality: str = ""


def decode_photograph(data: bytes, least_side: int | None = None) -> Photograph:
    """A JPEG may be decoded smaller, which is far quicker, but not below `least_side`."""
    if data[128:132] == b"DICM":
        return _decode_dicom(data)
    with blaming_the_file():
        image = open_picture(data)
        if image.format not in ("JPEG", "MPO"):
            _refuse_a_stack(image)
        full_width = image.width
        if least_side:
            image.draft(None, (least_side, least_side))
        reduced = image.width < full_width
        rgb = _to_rgb(image, data)
    colours = rgb.getcolors(2) or []
    if len(colours) == 2 and set(np.ravel([colour for _, colour in colours])) <= {0, 1, 255}:
        raise Unusable("it has only two flat colours, so it is a mask and not a photograph")
    return Photograph(rgb, reduced)


def decode_mask(data: bytes) -> np.ndarray:
    """bool (H, W): whatever is not black."""
    with blaming_the_file():
        image = open_picture(data)
        level = 127 if image.format == "JPEG" else 0
        if image.mode.startswith(("I", "F")):
            return np.asarray(ImageOps.exif_transpose(image)) > 0
        return np.asarray(np.asarray(_to_rgb(image, data)).max(axis=2) > level)


@contextmanager
def blaming_the_file(cause: str | None = None) -> Iterator[None]:
    """The bytes are in memory by now, so no error here is a passing one."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they can quote header fields
            yield
    except (Unusable, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise Unusable("it is not an image, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Exception as error:
        raise Unusable(cause or f"it is damaged or cut short ({error})") from None


def open_picture(data: bytes) -> Image.Image:
    if not data:
        raise Unusable("the file is empty")
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_size(*image.size)
    return image


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large()
    if min(width, height) < MIN_SIDE:
        raise Unusable(f"it is only {width} x {height} px")


def _too_large() -> Unusable:
    return Unusable(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels")


def _refuse_a_stack(image: Image.Image) -> None:
    """Further pages may only be thumbnails."""
    size = image.size
    for number, page in enumerate(ImageSequence.Iterator(image)):
        if number and page.width * page.height >= size[0] * size[1]:
            raise Unusable("it holds several pictures, not one photograph (see --modality)")
    image.seek(0)


def _to_rgb(image: Image.Image, data: bytes) -> Image.Image:
    deep_colour = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return _eight_bit(np.asarray(image))
    if image.has_transparency_data:
        black = Image.new("RGBA", image.size, "black")
        return Image.alpha_composite(black, image.convert("RGBA")).convert("RGB")
    if deep_colour and image.mode == "RGB" and np.asarray(image).max() < 16:
        return _eight_bit(np.asarray(image).astype(np.uint16) << 8 | _low_bytes(data))
    return image if image.mode == "RGB" else image.convert("RGB")


def _low_bytes(data: bytes) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. In the other byte order it keeps the low one."""

    def swapped(argument: object) -> object:
        other = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
        if isinstance(argument, tuple):
            return (swapped(argument[0]), *argument[1:])
        return other[str(argument)]

    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]  # type: ignore[arg-type]
    return np.asarray(ImageOps.exif_transpose(image))


def _eight_bit(pixels: np.ndarray, white: float | None = None) -> Image.Image:
    """Cameras put 8 or 12 bits into 16 without saying so; the brightest pixel tells."""
    pixels = np.nan_to_num(pixels.astype(np.float32))
    if white is None:
        peak = float(pixels.max())
        white = 1 if peak <= 1 else next((2**n - 1 for n in _DEPTHS if peak < 2**n), peak)
    return Image.fromarray((pixels * (255 / white) + 0.5).clip(0, 255).astype(np.uint8)).convert(
        "RGB"
    )


def _decode_dicom(data: bytes) -> Photograph:
    import pydicom
    from pydicom.pixels import apply_color_lut

    with blaming_the_file("it is a damaged DICOM file"):
        header = pydicom.dcmread(io.BytesIO(data))
        if "PixelData" not in header:
            raise Unusable("it is a DICOM file without a picture, or is cut short")
        if header.get("Modality") == "OPT" or int(header.get("NumberOfFrames") or 1) > 1:
            raise Unusable(
                "it is an OCT scan or a series of frames, not one photograph (see --modality)"
            )
        _check_size(header.Columns, header.Rows)
        syntax = header.file_meta.TransferSyntaxUID
        patient = str(header.get("PatientID") or "").strip()
        eye = str(header.get("ImageLaterality") or header.get("Laterality") or "")
    with blaming_the_file(f"its DICOM pixels ({syntax.name}) are damaged or have no decoder"):
        pixels, white = header.pixel_array, 2**header.BitsStored - 1
        if header.PhotometricInterpretation == "PALETTE COLOR":
            pixels, white = apply_color_lut(pixels, header)[..., :3], None
        elif header.PhotometricInterpretation == "MONOCHROME1":
            pixels = white - pixels
        image = _eight_bit(pixels, white)
    laterality = {"L": "left", "R": "right"}.get(eye, "")
    return Photograph(image, header_patient=patient, laterality=laterality)
