"""Vessel, lesion and disc measures on masks of known geometry."""

import math
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage, special
from scipy.spatial import KDTree

from hpc_retina.phantoms.fundus import phantom
from hpc_retina.tasks.segmentation.image_measures import measure_masks
from hpc_retina.tasks.segmentation.vessel_measures import EMPTY_REASONS, Disc, measure_vessels

SIDE = 400
AXIS = np.arange(SIDE) - (SIDE - 1) / 2
PLANE = AXIS + 1j * AXIS[:, None]
FOV = np.abs(PLANE) <= SIDE / 2
KINDS = {"vessels": "vessels", "optic_disc": "disc", "hard_exudates": "lesion"}


def tubes(*lines, width=5, degrees=0):
    """The pixels within `width` / 2 of some polylines, given as complex points from the centre."""
    steps = [
        np.linspace(a, b, int(3 * abs(b - a)) + 2) for line in lines for a, b in pairwise(line)
    ]
    points = np.concatenate(steps) * np.exp(1j * np.radians(degrees)) + 0.2 + 0.3j
    tree = KDTree(np.column_stack([points.real, points.imag]))
    grid = np.stack([PLANE.real, PLANE.imag], axis=-1)
    return np.isfinite(tree.query(grid, distance_upper_bound=width / 2)[0])


def spot(centre, diameter):
    return np.abs(PLANE - centre) <= diameter / 2


def soft(mask):
    return ndimage.gaussian_filter(mask.astype(np.float32) * 255, 0.7).round().astype(np.uint8)


def forks(start, step, depth):
    yield [start, start + step]
    for turn in (0.55, -0.55) if depth else ():
        yield from forks(start + step, 0.7 * step * np.exp(1j * turn), depth - 1)


# Along an axis or a diagonal, only some widths can be drawn on a grid of pixels.
@pytest.mark.parametrize(
    ("width", "degrees"), [(3, 0), (3, 10), (2.5, 22.5), (7, 45), (10, 45), (12, 70), (10, 90)]
)
def test_a_straight_vessel_has_its_length_and_calibre_in_any_direction(width, degrees):
    values = measure_vessels(tubes([-170, 170], width=width, degrees=degrees), FOV).values
    assert values["vessel_length_fw"] * SIDE == pytest.approx(340, abs=width + 1)
    assert values["vessel_calibre_fw"] * SIDE == pytest.approx(width, abs=0.2)
    assert values["vessel_tortuosity"] == pytest.approx(1, abs=0.005)
    assert values["branch_points"] == 0
    area = 340 * width + math.pi * width**2 / 4
    assert values["vessel_density"] == pytest.approx(area / FOV.sum(), rel=0.06)


def test_tortuosity_is_arc_over_chord():
    half_circle = 120 * np.exp(1j * np.linspace(0, math.pi, 200))
    assert measure_vessels(tubes(half_circle), FOV).values["vessel_tortuosity"] == pytest.approx(
        math.pi / 2, rel=0.01
    )
    x = np.linspace(-160, 160, 400)
    slope = 14 * 2 * math.pi / 80
    expected = 2 / math.pi * special.ellipe(-(slope**2))
    wave = tubes(x + 14j * np.sin(2 * math.pi * x / 80), degrees=17)
    assert measure_vessels(wave, FOV).values["vessel_tortuosity"] == pytest.approx(
        expected, rel=0.02
    )


def test_a_line_and_the_koch_curve_have_their_fractal_dimensions():
    for degrees in (0, 30, 45):
        line = measure_vessels(tubes([-200, 200], degrees=degrees), FOV).values
        assert line["fractal_dimension"] == pytest.approx(1, abs=0.02)
    points = np.array([300j, 1000 + 300j])
    for _ in range(5):
        bend = np.array([0, 1 / 3, 0.5 + 1j * math.sqrt(3) / 6, 2 / 3])
        points = np.append(points[:-1, None] + np.diff(points)[:, None] * bend, points[-1])
    canvas = Image.new("1", (1000, 1000))
    ImageDraw.Draw(canvas).line([(point.real, point.imag) for point in points], 1)
    values = measure_vessels(np.array(canvas), np.ones((1000, 1000), bool)).values
    assert values["fractal_dimension"] == pytest.approx(math.log(4) / math.log(3), abs=0.04)


@pytest.mark.parametrize("degrees", [0, 33])
def test_forks_and_crossings_count_once_and_bumps_and_holes_not_at_all(degrees):
    tree = tubes(*forks(-150 + 0j, 110, 3), degrees=degrees)
    assert measure_vessels(tree, FOV).values["branch_points"] == 7
    assert measure_vessels(soft(tree), FOV).values["branch_points"] == 7
    cross = tubes([-150, 150], [-40 - 140j, 40 + 140j], width=8, degrees=degrees)
    assert measure_vessels(cross, FOV).values["branch_points"] == 1
    rough = tubes([-150, 150], [50, 50 + 4j], width=9, degrees=degrees) & ~spot(0, 2)
    assert measure_vessels(rough, FOV).values["branch_points"] == 0


def test_the_connected_share_is_the_length_that_reaches_the_disc():
    vessels = tubes([0, 100], [-150 + 80j, 150 + 80j])
    values = measure_vessels(vessels, FOV, Disc(SIDE / 2, SIDE / 2, 40)).values
    assert values["disc_connected_share"] == pytest.approx(0.25, abs=0.01)
    assert values["largest_tree_share"] == pytest.approx(0.75, abs=0.01)


def test_mirroring_or_turning_changes_no_measure_by_five_percent():
    eye = phantom(3, 1024, "right")
    picture = Image.fromarray(eye.vessels.astype(np.uint8) * 255)

    def measured(view):
        return measure_vessels(np.asarray(view.resize((SIDE, SIDE), Image.Resampling.BOX)), FOV)

    upright = measured(picture).values
    for view in (picture.transpose(0), picture.rotate(90), picture.rotate(37)):
        assert measured(view).values == pytest.approx(upright, rel=0.05, nan_ok=True)


def test_lesions_and_the_disc_are_measured_in_disc_units():
    masks = {
        "vessels": tubes([-100, 120], width=5),
        "optic_disc": spot(120 - 20j, 50) | spot(-100j, 8),
        "hard_exudates": spot(-50 + 50j, 25) | spot(-100 + 50j, 25),
    }
    row = measure_masks(masks, KINDS, FOV).row()
    assert (row["disc_x_fw"], row["disc_y_fw"]) == pytest.approx((0.3, -0.05), abs=0.002)
    assert row["disc_diameter_fw"] == pytest.approx(50 / SIDE, rel=0.01)
    assert row["vessel_calibre_dd"] == pytest.approx(0.1, rel=0.03)
    assert row["hard_exudates_count"] == 2
    assert row["hard_exudates_area_da"] == pytest.approx(0.5, rel=0.03)
    assert row["hard_exudates_field_share"] == pytest.approx(2 * (25 / SIDE) ** 2, rel=0.03)
    assert (row["eye_side"], row[EMPTY_REASONS]) == ("right", "")
    mirrored = {name: mask[:, ::-1] for name, mask in masks.items()}
    assert measure_masks(mirrored, KINDS, FOV).row()["eye_side"] == "left"


@pytest.mark.parametrize(
    ("disc", "reason"),
    [
        (None, "there is no optic disc mask"),
        (spot(0, 0), "no optic disc was found"),
        (spot(100, 4), "not the size of an optic disc"),
        (spot(10, 50), "eye_side: the optic disc is not to one side"),
        (spot(195, 50), "cuts the optic disc"),
    ],
)
@pytest.mark.parametrize("vessels", [spot(0, 0), spot(0, 3), FOV], ids=["none", "speck", "all"])
def test_every_empty_cell_has_a_reason(vessels, disc, reason):
    masks = {"vessels": vessels, "hard_exudates": spot(0, 9), "optic_disc": disc}
    row = measure_masks(
        {n: mask for n, mask in masks.items() if mask is not None}, KINDS, FOV
    ).row()
    assert reason in row[EMPTY_REASONS]
    for name, value in row.items():
        assert (value != value) == (name in row[EMPTY_REASONS])
