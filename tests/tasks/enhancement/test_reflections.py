"""White discs from dust on the lens are removed, and nothing that could be a lesion is."""

import numpy as np
import pytest

from hpc_retina.phantoms.fundus import phantom
from hpc_retina.tasks.enhancement.inference import enhance_photograph
from hpc_retina.tasks.enhancement.relighting import RestoringEnhancer

PLACES = [(0.3, 0.5, 0.012), (0.5, 0.15, 0.02), (0.45, 0.85, 0.016), (0.12, 0.55, 0.02)]
WHITE, YELLOW, CREAM = (30, 30, 30), (30, 35, 8), (18, 35, 28)


def with_discs(image, light, places=PLACES, stretch=1):
    down, across = (np.indices(image.shape[:2]) + 0.5) / len(image)
    discs = sum(
        (0.5 + (radius - np.hypot((across - x) / stretch, down - y)) / 0.012).clip(0, 1)
        for x, y, radius in places
    )
    return (image + discs[..., None] * light).round().clip(0, 255).astype(np.uint8)


def enhanced(image, fov):
    return enhance_photograph(RestoringEnhancer(64, [4, 8], 1, 16, 8).eval(), image, fov)


@pytest.mark.parametrize("side", [256, 600])
def test_reflections_are_removed_and_counted(side):
    eye = phantom(0, side, "left")
    clean = eye.image // 4 * 3
    dusty = with_discs(clean, WHITE)
    image, change = enhanced(dusty, eye.fov)
    assert change.columns["reflections_removed"] == len(PLACES)
    before, after = (np.square(each.astype(int) - clean).sum() for each in (dusty, image))
    assert after < 0.05 * before


@pytest.mark.parametrize(
    "discs",
    [
        {"light": YELLOW},
        {"light": CREAM},
        {"light": WHITE, "places": PLACES[:1]},
        {"light": WHITE, "stretch": 2.2},
        {"light": (90, 90, 90)},
    ],
    ids=["exudates", "cotton wool", "only one", "not round", "too bright to fit"],
)
def test_what_could_be_a_lesion_stays(discs):
    eye = phantom(0, 256, "left")
    spotted = with_discs(eye.image // 4 * 3, **discs)
    assert (enhanced(spotted, eye.fov)[0] == spotted).all()


def test_white_spots_stay_in_a_grey_photograph():
    eye = phantom(0, 256, "left")
    spotted = with_discs(eye.image[..., [1, 1, 1]], WHITE)
    assert (enhanced(spotted, eye.fov)[0] == spotted).all()
