"""Decoding picture files into upright 8-bit RGB."""

import gzip
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.sources import MAX_FILE_BYTES

MAX_PIXELS = 80_000_000
MIN_SIDE = 16

# Not every format that Pillow knows: it would hand PostScript named .png to Ghostscript.
_FORMATS = ("JPEG", "PNG", "TIFF", "PPM", "BMP", "GIF", "WEBP", "JPEG2000")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GZIP_MAGIC = b"\x1f\x8b"
_PNG_DEPTH_AT = 24
_BIT_DEPTHS = (8, 12, 16)
_NEARLY_BLACK = 16
_JPEG_TOLERANCE = 32
"""How far JPEG compression may have moved a mask's value."""


@dataclass(frozen=True)
class Photograph:
    """A decoded photograph, and what its file's header says about it."""

    image: Image.Image
    reduced: bool = False
    """Whether the file holds more pixels than were decoded."""
    header_patient: str = ""
    """The header's patient id. Never store or print it as it is."""
    laterality: str = ""


def decode_picture(data: bytes, min_side: int | None = None) -> Photograph:
    """Decode any format but DICOM. A JPEG may be decoded smaller, but not below `min_side`."""
    with decoding_errors():
        data = _unzipped(data)
        if (deep := _decode_deep_tiff(data)) is not None:
            return Photograph(deep)
        image = open_picture(data)
        if image.format not in ("JPEG", "MPO"):
            _check_single([page.width * page.height for page in ImageSequence.Iterator(image)])
            image.seek(0)
        if (samples := _deep_colour_samples(image, data)) is not None:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            return Photograph(_upright(eight_bit(samples), orientation))
        full_width = image.width
        if min_side:
            image.draft(None, (min_side, min_side))
        reduced = image.width < full_width
        return Photograph(_to_rgb(image), reduced)


def decode_mask(data: bytes, values: Sequence[int | tuple[int, int, int]] = ()) -> np.ndarray:
    """bool (H, W): the pixels that have one of `values` or, without any, that are not black.

    A value is a grey level, a palette index or an RGB colour.
    """
    with decoding_errors():
        image = open_picture(_unzipped(data))
        lossy = image.format in ("JPEG", "MPO")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return np.isin(np.asarray(image), values) if values else np.asarray(image) > 0
        if image.mode in ("1", "L") and not (values or image.has_transparency_data):
            return _not_black(np.asarray(image.convert("L")), lossy)
        rgb = np.asarray(_to_rgb(image))
    if not values:
        return _not_black(np.maximum.reduce(np.moveaxis(rgb, 2, 0)), lossy)
    mask = np.zeros(rgb.shape[:2], dtype=bool)
    for value in values:
        distance = np.abs(rgb - np.asarray(value, dtype=np.int16)).max(axis=2)
        matches = distance <= (_JPEG_TOLERANCE if lossy else 0)
        if image.mode == "P" and isinstance(value, int) and not _has_grey(image, value):
            matches = np.asarray(image) == value
        mask |= matches
    return mask


def _not_black(levels: np.ndarray, lossy: bool) -> np.ndarray:
    """A palette's black may be a few levels above 0, as in DRIVE's second observer's files."""
    black = levels.min() if levels.min() < _NEARLY_BLACK else 0
    return np.asarray(levels > (127 if lossy else black))


def _unzipped(data: bytes) -> bytes:
    """STARE's files come as .ppm.gz."""
    if not data.startswith(_GZIP_MAGIC):
        return data
    with gzip.open(io.BytesIO(data)) as file:
        return file.read(MAX_FILE_BYTES)


def _has_grey(image: Image.Image, level: int) -> bool:
    return [level] * 3 in np.reshape(image.getpalette() or [], (-1, 3)).tolist()


@contextmanager
def decoding_errors(reason: str | None = None) -> Iterator[None]:
    """Turn a decoder's errors into `Unusable`. The bytes are in memory, so they are at fault."""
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
        raise Unusable(reason or f"it is damaged or cut short ({error})") from None


def open_picture(data: bytes) -> Image.Image:
    """Read a picture's header and check its size, without decoding the pixels."""
    if not data:
        raise Unusable("the file is empty")
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    check_size(*image.size)
    return image


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large()
    if min(width, height) < MIN_SIDE:
        raise Unusable(f"it is only {width} x {height} px")


def _too_large() -> Unusable:
    return Unusable(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels")


def _check_single(page_areas: Sequence[int]) -> None:
    """Pages after the first may only be thumbnails."""
    if any(area >= page_areas[0] for area in page_areas[1:]):
        raise Unusable("it holds several pictures, not one photograph (see --modality)")


def _to_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return eight_bit(np.asarray(image))
    if image.has_transparency_data:
        black = Image.new("RGBA", image.size, "black")
        return Image.alpha_composite(black, image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode_deep_tiff(data: bytes) -> Image.Image | None:
    """A grey or RGB TIFF of more than 8 bits, which Pillow misreads; None for any other file."""
    if not data.startswith(_TIFF_MAGIC):
        return None
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page, kinds = file.pages.first, tifffile.PHOTOMETRIC
        if np.max(page.bitspersample) <= 8 or page.photometric > kinds.RGB:
            return None
        check_size(page.imagewidth, page.imagelength)
        areas = [other.size for other in file.pages if other is not None]
        _check_single(areas if page.samplesperpixel <= 4 and page.imagedepth == 1 else [1, 1])
        samples = page.asarray()
        if page.axes.startswith("S"):
            samples = np.moveaxis(samples, 0, -1)
        if page.extrasamples == (tifffile.EXTRASAMPLE.UNSPECIFIED,):
            samples = samples[..., :-1]
        image = eight_bit(samples, 2**page.bitspersample - 1 if page.bitspersample < 16 else None)
        if page.photometric == kinds.MINISWHITE:
            image = ImageOps.invert(image)
        return _upright(image, int(page.tags.valueof("Orientation", 1)))


def _deep_colour_samples(image: Image.Image, data: bytes) -> np.ndarray | None:
    """The samples of a file of which Pillow would keep only the high bytes."""
    import imagecodecs

    if image.format == "PNG" and data[_PNG_DEPTH_AT] == 16:
        return np.asarray(imagecodecs.png_decode(data))
    if image.format == "JPEG2000":
        samples = np.asarray(imagecodecs.jpeg2k_decode(data))
        return samples if samples.itemsize > 1 else None
    if data.startswith(b"P6") and str(image.tile[0].args).endswith(" 65535)"):  # type: ignore[attr-defined]
        samples = np.frombuffer(data, ">u2", 3 * image.width * image.height, image.tile[0].offset)  # type: ignore[attr-defined]
        return samples.reshape(image.height, image.width, 3)
    return None


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def white_level(samples: np.ndarray) -> float:
    """The value of white. Cameras put 8 or 12 bits into 16 without saying so."""
    peak = float(np.nanmax(samples))
    return 1 if peak <= 1 else next((2**n - 1 for n in _BIT_DEPTHS if peak < 2**n), peak)


def eight_bit(samples: np.ndarray, white: float | None = None) -> Image.Image:
    """Grey or colour samples of any depth, with or without alpha, as RGB on black."""
    levels = np.atleast_3d(np.nan_to_num(samples.astype(np.float32)))
    channels = 3 if levels.shape[2] >= 3 else 1
    levels, alpha = levels[..., :channels], levels[..., channels:]
    levels = levels * (255 / (white or white_level(levels)))
    if alpha.size:
        levels *= alpha / white_level(alpha)
    pixels = (levels + 0.5).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels if channels == 3 else pixels[..., 0]).convert("RGB")
