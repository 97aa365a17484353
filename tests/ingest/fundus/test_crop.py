import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from scipy import ndimage
from support import encoded, eye

from hpc_retina.ingest.fundus.crop import crop_annotation, crop_photograph, find_field
from hpc_retina.metrics.duplicates import earlier_copies, matches_any
from hpc_retina.metrics.fingerprints import fingerprint
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.store.resampling import resize_mask, resize_photograph

EYE = phantom(1, 300, "left")


def frame(left=80, top=10, height=320, exposure=1.0, border=0):
    canvas = Image.new("RGB", (480, height), (border,) * 3)
    retina = Image.fromarray((EYE.image * exposure).astype(np.uint8))
    canvas.paste(retina, (left, top), Image.fromarray(EYE.fov))
    return canvas


def circle(image):
    field = find_field(image)
    return np.array(field.circle) * image.width / field.frame[0]


@given(
    left=st.integers(5, 175),
    cut=st.integers(-20, 40),
    light=st.sampled_from([(1.0, 0), (0.08, 0), (1.0, 30), (0.7, 255)]),
)
def test_the_circle_is_found_off_centre_cut_dark_or_on_a_border_that_is_not_black(left, cut, light):
    image = frame(left, -cut, 300 - 2 * cut, *light)
    assert circle(image) == pytest.approx([left + 150, 150 - cut, 150], abs=3)


def test_a_notch_and_burnt_in_text_are_left_outside():
    image = frame()
    draw = ImageDraw.Draw(image)
    draw.rectangle((320, 40, 350, 70), (170, 80, 40))
    draw.text((84, 12), "1947-07", "white")
    assert circle(image) == pytest.approx([230, 160, 150], abs=2)
    pixels, fov = crop_photograph(image, find_field(image), 64)
    assert not pixels[~fov].any()
    assert fov.mean() == pytest.approx(np.pi / 4, abs=0.01)


def test_a_cut_circle_is_padded_and_its_mask_keeps_the_cut():
    image = frame(top=-30, height=240)
    _, fov = crop_photograph(image, find_field(image), 100)
    assert np.flatnonzero(fov.any(axis=1))[[0, -1]] == pytest.approx([10, 89], abs=1)


def test_a_mask_moves_with_its_photograph():
    image, marked = frame(), np.zeros((320, 480), bool)
    marked[60:100, 200:260] = True
    image.paste("white", mask=Image.fromarray(marked))
    field = find_field(image)
    white = crop_photograph(image, field, 128)[0][..., 2] > 190
    moved = crop_annotation(marked, field, 128)
    assert (white & moved).sum() / (white | moved).sum() > 0.9


def test_fine_stripes_are_averaged_and_not_aliased():
    stripes = np.asarray(frame()).copy()
    stripes[100:220, 170:290] = 0
    stripes[100:220, 170:290:2] = 200
    image = Image.fromarray(stripes)
    centre = crop_photograph(image, find_field(image), 64)[0][26:38, 26:38]
    assert np.abs(centre.astype(int) - 100).max() <= 3


@given(st.integers(16, 70), st.integers(16, 70), st.integers(0, 255))
def test_any_picture_gives_a_square(width, height, level):
    noise = np.random.default_rng(level).integers(0, level + 1, (height, width, 3), np.uint8)
    image = Image.fromarray(noise)
    pixels, fov = crop_photograph(image, find_field(image), 32)
    assert pixels.shape == (32, 32, 3)
    assert fov.any()


def test_a_recompressed_smaller_copy_is_a_duplicate_and_another_eye_is_not():
    def print_of(image, size):
        return fingerprint(*crop_photograph(image, find_field(image), size))

    originals = [eye(seed, 256) for seed in range(8)]
    copy = Image.open(io.BytesIO(encoded(originals[2].reduce(2), "JPEG", quality=80)))
    prints = [print_of(image, 128) for image in originals]
    assert earlier_copies([*prints, print_of(copy, 64), "", "", prints[5]]) == {8: 2, 11: 5}
    assert matches_any([print_of(copy, 64), prints[0], ""], prints[1:]).tolist() == [1, 0, 0]


@pytest.mark.parametrize("stored", [256, 400])
def test_a_reduced_photograph_has_a_sharp_rim_nearly_as_bright_as_at_ingest(stored):
    image = frame().resize((1440, 960), Image.Resampling.BICUBIC)
    field = find_field(image)
    direct, direct_fov = crop_photograph(image, field, 128)
    large, large_fov = crop_photograph(image, field, stored)
    reduced, fov = resize_photograph(large, large_fov, 128), resize_mask(large_fov, 128)
    both = fov & direct_fov
    rim = both & ~ndimage.binary_erosion(both)
    assert not reduced[~fov].any()
    plain = np.asarray(Image.fromarray(large).resize((128, 128), Image.Resampling.LANCZOS))
    ours, plains = (abs(one[rim].mean() - direct[rim].mean()) for one in (reduced, plain))
    assert ours < 0.6 * plains
