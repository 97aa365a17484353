"""No wrong thickness without a flag: lesions, missing signal, neighbours and the uncertainty."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scan_sets import write_scans

from hpc_retina import load_model, train
from hpc_retina.phantoms.oct import Eye, phantom
from hpc_retina.tasks.oct_layers import bruchs_membrane
from hpc_retina.tasks.oct_layers.beliefs import Beliefs
from hpc_retina.tasks.oct_layers.neighbours import fuse_neighbours
from hpc_retina.tasks.oct_layers.quality_control import uncertainty_correction

AXIAL_UM, COLUMNS = 6.0, 256
CENTRE = slice(110, 146)  # a millimetre
ROWS = np.arange(128)[:, None]
ACROSS = np.arange(COLUMNS) - COLUMNS / 2


def line_scan(seed):
    return phantom(Eye(seed), rows=len(ROWS), columns=COLUMNS, axial_um=AXIAL_UM)


@pytest.fixture(scope="module", params=["network", "patches"])
def model(request, tmp_path_factory):
    """Neither has seen a lesion, as in the first release."""
    folder = tmp_path_factory.mktemp(request.param)
    data = write_scans(folder / "data", map(line_scan, range(16)))
    options = {"preset": "smoke", "images": 800, "validations": 1}
    if request.param == "patches":
        options = {"preset": "rathke"}
    return load_model(train("layers", data=data, out=folder / "run", workers=1, **options))


def clean():
    scan = line_scan(100)
    return scan.bscans[0], scan.boundaries[0, 7] - scan.boundaries[0, 0]


def hole():
    scan = line_scan(100)
    lines, inside = scan.boundaries[0], np.abs(ACROSS) < 8
    bscan = np.where(inside & (lines[6] > ROWS), 20, scan.bscans[0])
    return bscan, lines[7] - np.where(inside, lines[6], lines[0])


def detachment(beneath):
    scan = line_scan(100)
    lines, bscan = scan.boundaries[0], scan.bscans[0]
    rise = np.rint(18 * np.sqrt((1 - (ACROSS / 20) ** 2).clip(0))).astype(int)
    lifted = np.take_along_axis(bscan, (ROWS + rise).clip(max=len(ROWS) - 1), axis=0)
    lifted = np.where(lines[beneath] - rise <= ROWS, 35, lifted)
    return np.where(lines[beneath] <= ROWS, bscan, lifted), lines[7] - lines[0] + rise


def central_error_um(found, thickness):
    measured = found.boundaries[0, 7] - found.boundaries[0, 0]
    return abs(measured[CENTRE].mean() - thickness[CENTRE].mean()) * AXIAL_UM


def test_a_clean_scan_is_measured_everywhere(model):
    bscan, thickness = clean()
    found = model.segment(bscan)
    assert not found.flagged[0] and np.isfinite(found.boundaries).all()
    assert central_error_um(found, thickness) < 6


@pytest.mark.parametrize(
    "lesion",
    [hole, lambda: detachment(7), lambda: detachment(6)],
    ids=["macular hole", "RPE detachment", "subretinal fluid"],
)
def test_a_lesion_at_the_fovea_is_measured_or_flagged(model, lesion):
    bscan, thickness = lesion()
    found = model.segment(bscan)
    assert found.flagged[0] or central_error_um(found, thickness) <= 15


def test_a_hole_is_not_bridged(model):
    found = model.segment(hole()[0])
    assert "central millimetre" in found.flag_reasons[0]
    assert np.isnan(found.boundaries[0, :6, 124:132]).all()


def test_columns_without_signal_are_not_measured_and_spare_the_others(model):
    bscan, thickness = clean()
    found = model.segment(bscan * (np.arange(COLUMNS) >= 27))
    for values in (found.boundaries[0], found.uncertainty[0]):
        assert np.isnan(values[:, :27]).all() and np.isfinite(values[:, 40:]).all()
    assert central_error_um(found, thickness) < 6
    if model.architecture == "layers-network":  # the patches also stumble beside a black edge
        assert not found.flagged[0]


def test_beyond_its_labels_a_model_measures_only_up_to_its_first_doubt(model):
    model = copy.deepcopy(model)
    bscan = clean()[0].copy()
    bscan[:, 200:220] = 20
    assert np.isfinite(model.segment(bscan).boundaries[0, :, 235:]).all()
    model.judged[:, 160 // model.column_step :] = 0
    lines = model.segment(bscan).boundaries[0]
    assert np.isfinite(lines[:, :190]).all() and np.isnan(lines[:, 200:]).all()


def test_a_scan_that_is_seen_nowhere_is_not_filled_in_from_its_neighbours(model):
    bscans = clean()[0] * np.uint8([1, 0, 1])[:, None, None]
    found = model.segment(bscans, between_scans_um=30)
    assert list(found.flagged) == [False, True, False] and np.isnan(found.boundaries[1]).all()


@given(st.floats(0.5, 3))
def test_the_correction_puts_95_percent_of_errors_in_the_interval(scale):
    errors = np.abs(np.random.default_rng(0).normal(0, scale, 5000))
    assert uncertainty_correction(errors, patients=1000) == pytest.approx(scale, rel=0.04)
    assert abs(np.log(uncertainty_correction(errors, 1))) < abs(np.log(scale)) / 2 + 0.02
    assert uncertainty_correction(np.array([np.nan]), 0) == 1


@given(st.floats(20, 40), st.floats(1, 4))
def test_a_gaussian_belief_gives_its_own_mean_and_spread(mean, spread):
    density = np.exp(-0.5 * ((np.arange(64) - mean) / spread) ** 2)
    beliefs = Beliefs.of(torch.tensor(0.8 * density / density.sum())[None, :, None], first_row=100)
    assert beliefs.median.item() == pytest.approx(100 + mean, abs=0.05)
    assert beliefs.spread(beliefs.median).item() == pytest.approx(spread, abs=0.12)
    assert beliefs.present.item() == pytest.approx(0.8)


@given(st.floats(-0.2, 0.2), st.floats(0, 5e-5), st.sampled_from([11.0, 46.0]))
def test_bruchs_membrane_loses_its_bumps_and_keeps_the_curve_of_the_eye(tilt, bend, pitch_um):
    along_um = np.arange(-3000, 3000, pitch_um)
    wall_um, seen = 1000 + tilt * along_um - bend * along_um**2, np.abs(along_um + 2000) > 100
    dome = (1 - (along_um / 400) ** 2).clip(0)
    assert not bruchs_membrane.detached(wall_um, seen, pitch_um).any()
    detached = bruchs_membrane.detached(wall_um - 60 * dome, seen, pitch_um)
    assert detached[dome > 0.5].all() and not detached[dome == 0].any()
    smooth_um = bruchs_membrane.smoothed(wall_um - 10 * dome**4, 6 + 0 * dome, seen, pitch_um)
    assert np.abs(smooth_um - wall_um).max() < 2


def raster_lines(between_um):
    """True lines of the middle of a raster, each scan at another depth and tilt."""
    along_um, across_um = np.meshgrid(np.arange(-128, 128) * 11.5, np.arange(-4, 5) * between_um)
    layers = Eye(0).thickness_um(along_um, across_um)
    lines = -np.cumsum(layers[::-1], axis=0)[::-1].transpose(1, 0, 2) / 3.9
    depth, tilt = np.random.default_rng(0).normal(0, [[10], [0.01]], (2, 9))[..., None, None]
    return (300 + lines + depth + tilt * np.arange(256)).astype(np.float32)


@pytest.mark.parametrize("between_um", [30, 120, 250, 600])
def test_neighbours_leave_a_real_fovea_as_it_is(between_um):
    lines = raster_lines(between_um)
    fused, contradicted = fuse_neighbours(lines, 1 + 0 * lines, lines > 0, between_um, 3.9)
    assert np.abs(fused - lines).max() < 0.5 and not contradicted.any()


def test_a_doubtful_jump_follows_its_neighbours_and_a_confident_one_is_not_measured():
    truth = raster_lines(30)
    lines, uncertainty = truth.copy(), np.ones_like(truth)
    lines[4, 1, :20] += 12
    lines[4, 1, -20:] += 12
    uncertainty[4, 1, :20] = 6
    fused, contradicted = fuse_neighbours(lines, uncertainty, lines > 0, 30, 3.9)
    assert contradicted[4, 1, -20:].all() and contradicted.sum() == 20
    assert np.abs(fused - truth)[~contradicted].max() < 1
