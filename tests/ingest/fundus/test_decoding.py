import gzip
import io
import struct
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom.encaps import encapsulate
from support import encoded, eye, images_of, table_of, write_files

from hpc_retina import UserError, ingest
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.reading import decode_photograph, read_photograph

PIXELS = np.asarray(eye())
TWELVE_BIT = np.rint(PIXELS * (4095 / 255)).astype(np.uint16)
GREY = np.asarray(eye().convert("L"))
JPEG = encoded(eye(), "JPEG", quality=95, subsampling=0)
ALPHA = np.zeros(GREY.shape, np.uint16)


def decoded(content):
    return np.asarray(decode_photograph(content).image).astype(int)


def tiff(pixels, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, **options)
    return buffer.getvalue()


def dicom(pixels=PIXELS, colours="RGB", bits=8, jpeg=None, **fields):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    file.set_pixel_data(pixels, colours, bits)
    if jpeg:
        file.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
        file.PixelData, file.PhotometricInterpretation = encapsulate([jpeg]), "YBR_FULL_422"
        file["PixelData"].is_undefined_length = True
    file.update(fields)
    buffer = io.BytesIO()
    file.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        *(encoded(eye(), form) for form in ("PNG", "TIFF", "PPM", "BMP")),
        encoded(eye().convert("RGBA")),
        tiff(PIXELS.astype(np.uint16) * 257),
        *(tiff(TWELVE_BIT, byteorder=o) for o in "<>"),
        tiff(TWELVE_BIT, compression="zlib"),
        dicom(),
        dicom(TWELVE_BIT, bits=12),
        dicom(TWELVE_BIT, bits=16),
        tiff(np.moveaxis(TWELVE_BIT, 2, 0), photometric="rgb", planarconfig="separate"),
        tiff(PIXELS.astype(np.uint16) * 257, compression="lzw", tile=(32, 32)),
        tiff(PIXELS.astype(np.float32) / 255, photometric="rgb"),
        tiff(np.rot90(TWELVE_BIT), extratags=[(274, "H", 1, 6)]),
        imagecodecs.png_encode(TWELVE_BIT),
        *(imagecodecs.png_encode(np.dstack([TWELVE_BIT, ALPHA + top])) for top in (4095, 65535)),
        imagecodecs.jpeg2k_encode(TWELVE_BIT, reversible=True),
        b"P6 128 104 65535\n" + TWELVE_BIT.astype(">u2").tobytes(),
        gzip.compress(encoded(eye(), "PPM")),
        dicom(colours="YBR_FULL"),
    ],
    ids=lambda _: "",
)
def test_lossless_colour_formats_give_the_same_pixels(content):
    assert (decoded(content) == PIXELS).all()


@pytest.mark.parametrize(
    "content",
    [
        encoded(eye().convert("L")),
        encoded(eye().convert("LA")),
        encoded(Image.fromarray(GREY.astype(np.uint16) * 257)),
        encoded(Image.fromarray(np.rint(GREY * (4095 / 255)).astype(np.uint16))),
        tiff(GREY.astype(np.float32) / 255),
        dicom(255 - GREY, "MONOCHROME1"),
        dicom(np.rint(GREY * (4095 / 255)).astype(np.uint16), "MONOCHROME2", 16),
        dicom(
            np.rint(GREY * (1023 / 255)).astype(np.uint16),
            "MONOCHROME2",
            16,
            WindowCenter=512,
            WindowWidth=1024,
        ),
    ],
    ids=lambda _: "",
)
def test_grey_formats_give_the_same_pixels(content):
    assert (decoded(content) == GREY[..., None]).all()


@pytest.mark.parametrize(
    "content",
    [
        encoded(eye().quantize(256)),
        encoded(eye().convert("CMYK"), "JPEG", quality=95),
        dicom(jpeg=encoded(eye(), "JPEG", quality=95, subsampling=1)),
        dicom(jpeg=JPEG, PlanarConfiguration=1),
        dicom(jpeg=JPEG[:2] + JPEG[20:], PhotometricInterpretation="RGB"),
        dicom(jpeg=encoded(eye(), "JPEG", quality=95, keep_rgb=True)),
        dicom(np.asarray(eye().convert("YCbCr"))),
    ],
    ids=["palette", "cmyk", "dicom", "planar", "ybr-as-rgb", "rgb-as-ybr", "unpacked-ybr-as-rgb"],
)
def test_lossy_formats_keep_their_colours(content):
    assert np.abs(decoded(content) - PIXELS).mean() < 2.5


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF"])
def test_exif_rotation_is_applied(form):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(eye().transpose(Image.Transpose.ROTATE_90), form, exif=exif)
    assert np.abs(decoded(content) - PIXELS).mean() < 4


def test_what_is_transparent_is_black():
    rgba = np.dstack([np.where(GREY[..., None], PIXELS, 255), 255 * (GREY > 0)]).astype(np.uint8)
    assert (decoded(encoded(Image.fromarray(rgba))) == PIXELS).all()


def test_a_header_that_claims_too_many_pixels_is_refused_undecoded():
    png = encoded(eye())
    header = b"IHDR" + struct.pack(">II", 10_000, 10_000) + png[24:29]
    with pytest.raises(Unusable, match="80 megapixels"):
        decoded(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (encoded(Image.fromarray(GREY > 0)), "a mask"),
        (tiff(np.stack([GREY] * 5)), "several pictures"),
        (dicom(np.stack([GREY] * 2), "MONOCHROME2"), "OCT"),
        (dicom()[:-3000], "damaged"),
        (tiff(np.stack([GREY.astype(np.uint16)] * 5)), "several pictures"),
        (dicom(BurnedInAnnotation="YES"), "burnt-in text"),
        (dicom(ImageType=["DERIVED", "SECONDARY", "REPORT"]), "report page"),
        (dicom(Modality="DOC"), "report page"),
    ],
    ids=lambda _: "",
)
def test_what_is_no_photograph_is_named(content, reason):
    with pytest.raises(Unusable, match=reason):
        read_photograph(content)


def test_a_reduced_jpeg_decode_is_as_good_as_a_full_one(tmp_path):
    framed = Image.new("RGB", (2400, 1600))
    framed.paste(eye(3, 768), (700, 400))
    jpeg = encoded(framed, "JPEG", quality=95)
    files = {"a.jpg": jpeg, "b.png": encoded(Image.open(io.BytesIO(jpeg)), compress_level=1)}
    reduced, full = images_of(ingest(write_files(tmp_path / "in", files), out=tmp_path / "set"))
    assert np.abs(reduced - full).mean() < 1.5


def test_header_fields_never_reach_the_set(tmp_path, monkeypatch, capsys):
    secrets = {"PatientID": "MRN0451199", "PatientName": "Zzyzx^Q", "PatientBirthDate": "19470712"}
    files = {
        "IM0001": dicom(**secrets, ImageLaterality="L"),
        "1.2.840.77": dicom(**secrets, ImageLaterality="R"),
        "other.DCM": dicom(PatientID="MRN0451200"),
        "blank.dcm": dicom(PatientID="Anonymous"),
        "cut.dcm": dicom(**secrets)[:-3000],
    }
    folder, tables = write_files(tmp_path / "in", files), []
    for run, home in enumerate(["one", "one", "two"]):
        monkeypatch.setenv("HOME", str(tmp_path / home))
        tables.append(table_of(ingest(folder, size=32, out=tmp_path / f"set{run}")))
    first, again, other_key = (table["patient"] for table in tables)
    assert first["IM0001"] == first["1.2.840.77"] != first["other"]
    assert first["IM0001"] == again["IM0001"] != other_key["IM0001"]
    assert list(tables[0]["laterality"][["IM0001", "1.2.840.77"]]) == ["left", "right"]
    assert not tables[0]["patient_known"]["blank"]
    key = tmp_path / "one/.config/hpc-retina/patient.key"
    assert key.stat().st_mode & 0o777 == 0o600
    written = b"".join(f.read_bytes() for f in (tmp_path / "set0").rglob("*") if f.is_file())
    written += "".join(capsys.readouterr()).encode()
    for secret in ("MRN04511", "Zzyzx", "19470712", key.read_text()):
        assert secret.encode() not in written


def test_names_cannot_part_the_photographs_of_one_header_s_patient(tmp_path):
    people = {"visit1_left.dcm": "A17", "visit2_left.dcm": "A17", "x_left.dcm": "B4"}
    folder = write_files(tmp_path / "in", {n: dicom(PatientID=p) for n, p in people.items()})
    options = {"size": 32, "patient_key": write_files(tmp_path, {"key": "k" * 40}) / "key"}
    with pytest.raises(UserError, match="name one person"):
        ingest(folder, out=tmp_path / "guessed", **options)
    (folder / "x_left.dcm").unlink()  # one id in every header may be an anonymiser's
    assert ingest(folder, out=tmp_path / "set", **options).joinpath("label_problems.csv").exists()
