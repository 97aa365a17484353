import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont, ImageOps
from support import encoded, eye

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.crop import crop_photograph
from hpc_retina.ingest.fundus.reading import read_photograph
from hpc_retina.phantoms.fundus import phantom

EYE = phantom(3, 256, "left")


def wide_field(seed, size=(400, 320)):
    """An angiogram that fills its frame: curved vessels from the centre, darker outwards."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[-1 : 1 : size[1] * 1j, -1 : 1 : size[0] * 1j]
    picture = Image.new("L", size, 50)
    for heading in rng.uniform(0, 2 * np.pi, 30):
        turns = heading + np.cumsum(rng.normal(rng.normal(0, 0.03), 0.08, 45))
        path = np.cumsum(6 * np.column_stack([np.cos(turns), np.sin(turns)]), axis=0)
        ImageDraw.Draw(picture).line((path + np.divide(size, 2)).ravel().tolist(), 230, 2)
    shaded = np.asarray(picture) * np.exp(-0.8 * (x**2 + y**2)) + rng.normal(0, 1, x.shape)
    return Image.fromarray(shaded.clip(0, 255).astype(np.uint8)).convert("RGB")


def written(image, text, at, colour="white", size=14):
    """A copy with text on it, and the text's pixels."""
    ink, image = Image.new("L", image.size), image.copy()
    ImageDraw.Draw(ink).multiline_text(at, text, 255, ImageFont.load_default(size))
    image.paste(colour, mask=ink)
    return image, np.asarray(ink) > 64


def kept(image, form="PNG"):
    """The field, and which of the picture's own pixels it keeps."""
    _, field = read_photograph(encoded(image, form), 256)
    xs, ys = ((np.arange(side) + 0.5) * field.frame[0] / image.width for side in image.size)
    return field, field.contains(xs, ys)


def discs(background, *colours):
    picture = Image.new("RGB", (300, 300), background)
    for number, colour in enumerate(colours):
        ImageDraw.Draw(picture).circle((110, 150), 60 / (number + 1), colour)
    return picture


@pytest.mark.parametrize("form", ["PNG", "JPEG"])
@pytest.mark.parametrize(
    "mask",
    [
        discs("black"),
        discs("black", "white"),
        discs("black", "#404040"),
        discs("white", "grey", "black"),
        discs("black", "red", "blue", "lime"),
        discs("black", "#3f3f3f", "#7f7f7f", "#bdbdbd", "#fcfcfc"),
        Image.fromarray(EYE.vessels).convert("L").resize((1200, 1200), Image.Resampling.BILINEAR),
    ],
    ids=["empty", "binary", "grey", "on-white", "coloured", "confidence", "soft-vessels"],
)
def test_a_mask_is_not_taken_for_a_photograph(mask, form):
    with pytest.raises(Unusable, match="mask"):
        read_photograph(encoded(mask, form), 256)


def test_a_mask_of_class_numbers_is_not_taken_for_a_photograph():
    with pytest.raises(Unusable, match="mask"):
        read_photograph(encoded(discs("black", "#010101", "#020202")))


@pytest.mark.parametrize("exposure", [0.06, 1, 2.5])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_dark_blown_out_and_grey_photographs_are_kept(exposure, mode):
    image = Image.fromarray((EYE.image * exposure).clip(0, 255).astype(np.uint8)).convert(mode)
    assert not kept(ImageOps.expand(image, 30), "JPEG")[0].is_fallback


@settings(max_examples=12)
@given(st.integers(0, 1000))
def test_a_wide_field_is_kept_whole_without_a_circle(seed):
    field, pixels = kept(wide_field(seed))
    assert field.is_fallback
    assert pixels.mean() > 0.97


@pytest.mark.parametrize("background", ["black", "white"])
@pytest.mark.parametrize(
    ("columns", "rows", "step"), [(2, 1, 280), (2, 1, 250), (1, 2, 270), (2, 2, 270)]
)
def test_several_eyes_in_one_picture_are_skipped(background, columns, rows, step):
    picture = Image.new("RGB", (columns * step + 20, rows * step + 20), background)
    for column, row in np.ndindex(columns, rows):
        place = (column * step + 8, row * step + 8)
        picture.paste(Image.fromarray(EYE.image), place, Image.fromarray(EYE.fov))
    with pytest.raises(Unusable, match="two or more"):
        read_photograph(encoded(picture, "JPEG"), 256)


@pytest.mark.parametrize(
    ("text", "at", "colour", "form"),
    [
        ("DOE JANE\nF 61", (4, 4), "white", "PNG"),
        ("Hans Muller\n1947-07-12\nOD", (300, 255), "yellow", "JPEG"),
        ("ID 0451199  12/03/2021", (120, 298), "lime", "JPEG"),
    ],
)
def test_text_is_blacked_out_where_there_is_no_circle(text, at, colour, form):
    image, ink = written(wide_field(1), text, at, colour)
    field, pixels = kept(image, form)
    assert not pixels[ink].any()
    assert pixels.mean() > 0.85
    stored, fov = crop_photograph(image, field, 200)
    assert not stored[~fov].any()


def test_text_is_blacked_out_where_the_circle_reaches_under_it():
    large = Image.fromarray(phantom(3, 512, "left").image).crop((0, 70, 512, 442))
    image, ink = written(large, "SMITH 29.05.2006", (200, 4), "lime")
    field, pixels = kept(image)
    assert not field.is_fallback
    assert not pixels[ink].any()


def test_a_failed_shot_with_only_a_name_on_it_is_skipped():
    noise = np.random.default_rng(0).integers(0, 6, (320, 400, 3), np.uint8)
    with pytest.raises(Unusable, match="no retina"):
        read_photograph(encoded(written(Image.fromarray(noise), "DOE JANE\nF 61", (4, 4))[0]))


@pytest.mark.parametrize("eyes", [0, 1, 2])
def test_a_report_page_is_skipped_and_a_captioned_photograph_is_not(eyes):
    page = Image.new("RGB", (620, 877), "white")
    for number in range(eyes):
        page.paste(eye(number, 192), (40 + 280 * number, 300))
    report, _ = written(page, "Patient: Jane Doe, born 1947-07-12\n" * 6, (40, 40), "black")
    with pytest.raises(Unusable, match="report page"):
        read_photograph(encoded(report, "JPEG"), 256)
    figure = Image.new("RGB", (400, 320), "white")
    figure.paste(Image.fromarray(EYE.image), (70, 10), Image.fromarray(EYE.fov))
    figure, ink = written(figure, "Figure 2: left eye", (10, 295), "black")
    assert not kept(figure)[1][ink].any()
