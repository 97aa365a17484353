"""The crops that the network trains on, and the lesions that are simulated in them."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scan_sets import small_scan

from hpc_retina.phantoms.oct import BOUNDARIES, Eye
from hpc_retina.tasks.oct_layers import crops, lesions
from hpc_retina.tasks.oct_layers.crops import random_crop, rarity
from hpc_retina.tasks.oct_layers.lesions import NOT_SEEN, Canvas, paint_lesion

seeds = st.integers(0, 2**32 - 1)
LINES = np.array([130.0, 138, 156, 165, 173, 195, 204, 212])[:, None] + np.linspace(0, 9, 300)
DEPTHS = np.repeat(np.arange(260, dtype=np.float32)[:, None], 300, axis=1)


def canvas_of(image, seed, lines=LINES, names=BOUNDARIES):
    return Canvas(image, lines, names, (3.9, 11.5), np.random.default_rng(seed))


@given(seeds)
def test_a_crops_target_lies_on_its_boundary(seed):
    line = 60 + 10 * np.sin(np.arange(90) / 15)
    image = np.exp(-((np.arange(128)[:, None] - line) ** 2) / 8).astype(np.float32)
    lines = np.stack([line, np.full(90, np.nan)])
    with mock.patch.object(crops, "_random_intensities", lambda crop, rng: crop):
        crop, target = random_crop(image, lines, (64, 40), 4, np.random.default_rng(seed))
    inside = (target[0] > 3) & (target[0] < 60)
    assert np.abs(crop[:, ::4].argmax(axis=0) - target[0])[inside].max(initial=0) < 1.5
    assert np.isnan(target[1]).all() or (target == NOT_SEEN).all()


def test_a_rasters_fovea_gets_far_more_than_its_share_of_crops():
    lines = small_scan(Eye(0), "volume", scans=25).boundaries
    weights = rarity(lines)
    assert weights[11:14, 28:36].sum() > 0.3 * weights.sum()  # 1.5% of the raster
    lines[0] = np.nan
    assert not rarity(lines)[0].any()


@given(seeds)
def test_labels_move_with_the_tissue_that_a_detachment_lifts(seed):
    canvas = canvas_of(DEPTHS, seed)  # each pixel holds the row that it came from
    canvas.detach(canvas.line("BM") - 2, canvas.dome(150, 1500, 150), grey=-1, noise=0)
    came_from = np.take_along_axis(canvas.bscan, canvas.boundaries.round().astype(int), axis=0)
    assert np.abs(came_from - LINES).max() <= 2  # two warps and this line each round
    assert LINES[6, 150] - canvas.boundaries[6, 150] == pytest.approx(150 / 3.9, abs=0.1)


@given(seeds, st.sampled_from([lesions.drusen, lesions.pigment_epithelial_detachment]))
def test_bruchs_membrane_stays_beneath_a_lifted_rpe(seed, lesion):
    canvas = canvas_of(DEPTHS, seed)
    lesion(canvas, 150)
    np.testing.assert_allclose(canvas.boundaries[7], LINES[7], atol=1e-4)
    assert (LINES[6] - canvas.boundaries[6]).max() > 0.5


def test_a_full_thickness_hole_has_no_boundary_above_the_rpe():
    canvas = canvas_of(np.ones_like(DEPTHS), 0)
    lesions.macular_hole(canvas, 150)
    assert list(canvas.boundaries[:, 150] == NOT_SEEN) == [True] * 6 + [False] * 2
    assert canvas.bscan[140:205, 150].mean() < 0.2
    _, target = random_crop(canvas.bscan, canvas.boundaries, (160, 96), 1, canvas.rng, 150)
    assert (target[0] == NOT_SEEN).any() and (target[7] > 0).all()


@given(seeds, st.integers(-20, 320), st.sampled_from([[0, 1], [0, 7], list(range(8))]))
def test_any_lesion_anywhere_keeps_labels_ordered_and_invents_none(seed, centre, kept):
    lines = LINES[kept] - 120
    lines[:, :40] = np.nan
    canvas = canvas_of(DEPTHS / 260, seed, lines, [BOUNDARIES[index] for index in kept])
    paint_lesion(canvas, centre)
    placed = np.where(canvas.boundaries == NOT_SEEN, np.nan, canvas.boundaries)
    assert np.isfinite(canvas.bscan).all() and canvas.bscan.dtype == np.float32
    assert np.isnan(placed[:, :40]).all() and not (np.diff(placed, axis=0) < -1e-3).any()
