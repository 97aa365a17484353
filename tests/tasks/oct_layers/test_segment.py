import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scan_sets import small_scan, write_scans
from support import json_of, write_files

from hpc_retina import UserError, assess, ingest, load_model, open_set, segment, train
from hpc_retina.phantoms.oct import BOUNDARIES, Eye
from hpc_retina.store.volumes import Spacing, VolumeSet
from hpc_retina.tasks.oct_layers.config import LayersConfig
from hpc_retina.tasks.oct_layers.data import select_scans
from hpc_retina.tasks.oct_layers.framing import Geometry, Unsuitable, frame_of
from hpc_retina.tasks.oct_layers.method import LayersMethod
from hpc_retina.tasks.oct_layers.segment import SegmentLayersJob
from hpc_retina.tasks.segmentation.config import SegmentSettings
from hpc_retina.training.method import Sampler

NEW = Eye(100)


@pytest.fixture(scope="module")
def runs(scans, trained, tmp_path_factory):
    rathke = train("layers", data=scans, preset="rathke", out=tmp_path_factory.mktemp("rathke"))
    return {"network": trained("layers"), "patches": rathke}


@pytest.fixture(scope="module", params=["network", "patches"])
def model(runs, request):
    return load_model(runs[request.param])


def volumes_of(path):
    volumes = VolumeSet(path)
    return {volume.id: volume for volume in map(volumes.volume, volumes.table.index)}


def error_px(model, volume):
    """The model's best guess counts, also where it does not see a boundary."""
    result = model.segment_bscan(volume.bscans[0], model.frame(Geometry.of(volume.columns())))
    return np.abs(result.boundaries - volume.boundaries).mean()


def test_a_segmentation_keeps_its_sources_columns_and_knows_who_was_seen(scans, runs, tmp_path):
    found = VolumeSet(segment(runs["network"], data=scans, out=tmp_path))
    source = VolumeSet(scans)
    assert found.kind == "segmentation" and found.source().identity == source.identity
    assert set(source.table) <= set(found.table)
    assert list(found.table["seen_by_model"]) == list(source.table["split"] != "test")
    volume = found.volume(0)
    assert volume.bscans is None and volume.boundary_names == BOUNDARIES
    assert volume.uncertainty.shape == (1, 8, 64) and (volume.uncertainty > 0).all()
    options = SegmentSettings.check({"run": runs["network"], "data": scans, "out": tmp_path})
    written = sum(shard.stat().st_size for shard in found.shards)
    assert 0.2 < SegmentLayersJob(options).estimate()[0] / written < 5


def test_a_training_scan_under_another_name_counts_as_seen(runs, tmp_path):
    copy = small_scan(Eye(0))
    copy = replace(copy, id="copy", row={**copy.row, "patient": "other", "split": "test"})
    data = write_scans(tmp_path / "data", [copy, small_scan(NEW)])
    found = VolumeSet(segment(runs["patches"], data=data, out=tmp_path / "out"))
    assert list(found.table["seen_by_model"]) == [True, False]


def test_results_depend_on_neither_shard_nor_labels(runs, tmp_path):
    volumes = [small_scan(Eye(seed), "volume", scans=3) for seed in (100, 101)]
    bare = [replace(one, boundaries=None, boundary_names=()) for one in reversed(volumes)]
    sets = write_scans(tmp_path / "a", volumes, 2), write_scans(tmp_path / "b", bare, 1)
    one, other = (
        volumes_of(segment(runs["network"], data=data, out=data.with_suffix(".out"), workers=1))
        for data in sets
    )
    for name in ("boundaries", "uncertainty", "quality_score"):
        for key in one:
            np.testing.assert_array_equal(getattr(one[key], name), getattr(other[key], name))


@pytest.mark.parametrize("laterality", ["left", "right"])
def test_either_eye_is_segmented_without_being_stated(model, laterality):
    scan = replace(small_scan(Eye(100, laterality)), laterality="")
    assert error_px(model, scan) < 0.6
    found = model.segment(scan)
    assert not found.flagged.any() and np.isfinite(found.boundaries).all()


def test_other_sizes_and_spacings_come_back_in_their_own_pixels(model):
    assert error_px(model, small_scan(NEW, rows=192, columns=150, axial_um=3.0)) < 1.2
    assert error_px(model, small_scan(NEW, rows=141)) < 0.6
    whole = small_scan(NEW)
    middle = {name: getattr(whole, name)[..., 15:49] for name in ("bscans", "boundaries")}
    assert error_px(model, replace(whole, **middle, positions=None)) < 0.7


@pytest.mark.parametrize(
    ("scan", "cause"),
    [
        (small_scan(NEW, "circle"), "another scan pattern"),
        (replace(small_scan(NEW, rows=120), spacing=Spacing()), "the scan has no axial spacing"),
        (replace(small_scan(NEW), spacing=Spacing(6.0, 230.0)), "2 times as long"),
        (replace(small_scan(NEW), spacing=Spacing(0.006, 114.0)), "too small"),
    ],
)
def test_an_unsuitable_volume_is_skipped_and_listed(runs, scan, cause, tmp_path):
    good = small_scan(Eye(101))
    data = write_scans(tmp_path / "data", [scan, good], shard_size=1)
    out = segment(runs["patches"], data=data, out=tmp_path / "out", workers=1)
    assert list(volumes_of(out)) == [good.id]
    ((source, reason),) = pd.read_csv(out / "skipped.csv")[["source", "reason"]].to_numpy()
    assert source == scan.id and cause in reason


def test_a_set_without_a_suitable_volume_is_refused_before_any_work(runs, tmp_path):
    data = write_scans(tmp_path / "data", [small_scan(NEW, "circle")])
    with pytest.raises(UserError, match=r"(?s)none of the 1 volumes.*another scan pattern"):
        segment(runs["patches"], data=data, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("columns", "lateral_um", "read_as"),
    [(512, 11.2, 512), (512, None, 512), (1536, 5.7, 768), (200, 30.0, 522), (768, None, 768)],
)
def test_a_model_without_lateral_spacing_reads_other_widths(columns, lateral_um, read_as):
    duke = Geometry("straight", 496, 768, 3.87, None)
    assert frame_of(Geometry("straight", 496, columns, 3.87, lateral_um), duke).columns == read_as


def test_a_missing_spacing_is_blamed_on_the_side_that_lacks_it():
    model, scan = Geometry("straight", 96, 64, None, None), Geometry("straight", 200, 64, 2.0, None)
    with pytest.raises(Unsuitable, match=r"the model has no axial spacing\. To read it, train"):
        frame_of(scan, model)


def test_a_loaded_model_segments_an_item_of_open_set_and_a_plain_array(runs, tmp_path):
    model, raster = load_model(runs["network"]), small_scan(NEW, "volume", scans=3)
    expected = model.segment(raster)
    item = open_set(write_scans(tmp_path, [raster]))[0]
    spacing = raster.spacing._asdict()
    for found in (
        model.segment(item),
        model.segment(item["bscans"], **spacing),
        model.segment(raster.bscans, **spacing),
    ):
        np.testing.assert_allclose(found.boundaries, expected.boundaries, atol=1e-3)
        assert found.flag_reasons == expected.flag_reasons
    assert model.segment(raster.bscans[0]).boundaries.shape == (1, 8, 64)
    for bad, cause in (
        (raster.bscans.astype(float), "floats from 0 to 1"),
        (raster.bscans[0, 0], "rows, columns"),
        (raster.bscans[:, :50], "no axial spacing"),
        ({"boundaries": item["boundaries"]}, "no B-scans"),
    ):
        with pytest.raises(UserError, match=cause):
            model.segment(bad)


def test_columns_without_signal_lower_the_measured_share(runs, tmp_path):
    scan = small_scan(NEW)
    dark = replace(scan, id="dark", bscans=scan.bscans * (np.arange(64) >= 8))
    data = write_scans(tmp_path / "data", [scan, dark])
    found = segment(runs["network"], data=data, out=tmp_path / "found", workers=1)
    table = pd.read_csv(assess(found, out=tmp_path / "results", workers=1) / "thickness.csv")
    shares = table[table["layer"] == "ILM to BM"].set_index("id")["measured_share"]
    assert shares[scan.id] == 1 and 0.7 < shares["dark"] <= 56 / 64


def test_lesion_share_puts_lesions_into_the_training_crops(scans):
    data, _ = select_scans([VolumeSet(scans)])

    def thickest(share):
        config = LayersConfig(modes=2, width=2, depth=1, lesion_share=share)
        targets = LayersMethod(config, data).batch(Sampler(0, range(48)))["targets"]
        return np.where(targets[:, 6:].min(axis=1) > 0, targets[:, 7] - targets[:, 6], 0).max()

    assert thickest(1) > 1.5 * thickest(0)  # drusen and detachments part the RPE from BM


def test_a_patch_model_is_fitted_in_one_step_and_cannot_be_fine_tuned(scans, runs, tmp_path):
    config = LayersConfig(appearance="patches")
    assert config.images == config.batch_size
    with pytest.raises(UserError, match="--init fine-tunes a network"):
        train("layers", data=scans, init=runs["patches"], out=tmp_path)


@pytest.mark.parametrize("flags", [{"lr": 0.1}, {"lesion_share": 0.5}, {"windows": 8}])
def test_a_setting_that_rathke_ignores_is_refused(scans, flags, tmp_path):
    with pytest.raises(UserError, match="has no effect"):
        train("layers", data=scans, preset="rathke", out=tmp_path, **flags)


def test_blank_flipped_and_cut_off_scans_are_flagged_and_still_ordered(model):
    scan = small_scan(NEW)
    good = scan.bscans[0]
    spoilt = [
        0 * good,
        0 * good + 255,
        np.random.default_rng(0).integers(0, 60, good.shape, np.uint8),
        good[::-1],
        np.pad(good[45:], ((0, 45), (0, 0)), "edge"),
        np.pad(good[:60], ((36, 0), (0, 0)), "edge"),
        good * (np.arange(64) < 40),
    ]
    bare = replace(scan, bscans=np.stack([good, *spoilt]), boundaries=None, positions=None)
    found = model.segment(bare)
    assert list(found.flagged) == [False] + [True] * len(spoilt)
    assert "upside down" in found.flag_reasons[4] and "leaves the image" in found.flag_reasons[5]
    assert (found.quality_score[1:] > found.quality_score[0]).all()
    assert not (np.diff(found.boundaries, axis=1) < 0).any()
    assert np.isfinite(found.boundaries[0]).all() and np.isnan(found.boundaries[1:3]).all()


def test_the_score_rises_with_the_error(runs):
    model, scan = load_model(runs["network"]), small_scan(NEW)
    noise = np.random.default_rng(0).normal(0, 1, scan.bscans.shape)
    noisy = [(scan.bscans + sd * noise).clip(0, 254).astype(np.uint8) for sd in (0, 45, 120)]
    noisy = [replace(scan, bscans=bscans) for bscans in noisy]
    assert (np.diff([error_px(model, one) for one in noisy]) > 0).all()
    assert (np.diff([model.segment(one).quality_score[0] for one in noisy]) > 0).all()


def test_circles_are_learnt_from_mixed_and_partial_labels(tmp_path):
    circles = []
    for seed in range(12):
        circle = small_scan(Eye(seed), "circle", rows=120 - 24 * (seed == 4))
        lines = circle.boundaries.copy()
        lines[..., 5 * seed : 5 * seed + 12] = np.nan
        kept = [0, 1, 7] if seed % 3 == 0 else list(range(8))
        names = tuple(BOUNDARIES[k] for k in kept)
        circles.append(replace(circle, boundaries=lines[:, kept], boundary_names=names))
    data = write_scans(tmp_path / "data", circles)
    model = load_model(train("layers", data=data, preset="rathke", out=tmp_path / "run"))
    assert model.boundary_names == BOUNDARIES
    circle = small_scan(NEW, "circle", rows=120)
    assert error_px(model, circle) < 0.8
    lines, degrees = model.segment(circle).boundaries, np.arange(64) * 360 / 64
    for order, angles in {
        "TINST": -degrees,
        "NSTIN": 180 - degrees,
        "NITSN": 180 + degrees,
    }.items():
        columns = (angles % 360 * 64 / 360).round().astype(int)
        turned = replace(circle, bscans=circle.bscans[..., columns], order=order)
        np.testing.assert_array_equal(model.segment(turned).boundaries, lines[..., columns])
    item = open_set(write_scans(tmp_path / "turned", [turned]))[0]
    np.testing.assert_allclose(model.segment(item).boundaries, lines[..., columns], atol=1e-3)


def test_two_boundaries_in_one_volume_without_val_are_enough(tmp_path):
    volume = small_scan(Eye(0), "volume", scans=5)
    volume = replace(volume, boundaries=volume.boundaries[:, ::7], boundary_names=("ILM", "BM"))
    data = write_scans(tmp_path / "data", [replace(volume, row={**volume.row, "split": "train"})])
    run = train("layers", data=data, preset="rathke", out=tmp_path / "run")
    assert json_of(run / "run.json")["validation"] == {}
    scan = small_scan(NEW)
    scan = replace(scan, boundaries=scan.boundaries[:, ::7], boundary_names=("ILM", "BM"))
    assert error_px(load_model(run), scan) < 2


def test_data_that_cannot_make_one_model_is_refused(scans, tmp_path):
    scan = small_scan(Eye(0))
    others = {
        "scan pattern": small_scan(Eye(0), "circle"),
        "neither list holds": replace(scan, boundary_names=("top", *BOUNDARIES[1:])),
    }
    for cause, other in others.items():
        data = [scans, write_scans(tmp_path / cause, [other])]
        with pytest.raises(UserError, match=cause):
            train("layers", data=data, preset="smoke", out=tmp_path / "run")
    bare = write_scans(tmp_path / "bare", [replace(scan, boundaries=None, boundary_names=())])
    with pytest.raises(UserError, match="start without labels"):
        train("layers", data=bare, preset="smoke", out=tmp_path / "run")


@pytest.mark.parametrize("content", [b"", b"not MATLAB" * 40, b"MATLAB 5.0".ljust(124) + b"\0\1IM"])
def test_another_mat_file_is_refused(scans, content, tmp_path):
    file = write_files(tmp_path, {"model2D.mat": content}) / "model2D.mat"
    with pytest.raises(UserError, match="not Rathke's model"):
        segment(file, data=scans, out=tmp_path / "out")


def test_the_published_model_meets_its_example(scans, tmp_path):
    if not os.environ.get("HPC_RETINA_TEST_DATA"):
        pytest.skip("set HPC_RETINA_TEST_DATA to the folder of real images (docs/architecture.md)")
    folder = Path(os.environ["HPC_RETINA_TEST_DATA"]) / "oct" / "rathke_circular"
    data = ingest(folder, dataset="rathke-circular", out=tmp_path / "data")
    found = VolumeSet(segment(folder / "model2D.mat", data=data, out=tmp_path / "out")).volume(0)
    assert np.abs(found.boundaries - VolumeSet(data).volume(0).boundaries).mean() <= 0.95
    assert not found.flagged.any() and not found.row["seen_by_model"]
    with pytest.raises(UserError, match="another scan pattern"):
        segment(folder / "model2D.mat", data=scans, out=tmp_path / "lines")


@given(st.integers(40, 200), st.integers(20, 120), st.floats(0.5, 2))
def test_lines_follow_their_pixels_to_the_models_scale_and_back(rows, columns, axial_um):
    scan = Geometry("straight", rows, columns, axial_um, 64 / columns)
    frame = frame_of(scan, Geometry("straight", 96, 64, 1.0, 1.0))
    lines = np.linspace(0.4, 0.6, columns)[None] * rows
    image = np.exp(-((np.arange(rows)[:, None] - lines) ** 2) / 18).astype(np.float32)
    pixels, moved = frame.pixels(image), frame.lines(lines)
    np.testing.assert_allclose(np.arange(frame.rows) @ pixels / pixels.sum(0), moved[0], atol=0.3)
    restored, *_ = frame.restored(moved, 0 * moved, moved > 0)
    np.testing.assert_allclose(restored[:, 2:-2], lines[:, 2:-2], atol=1e-3)
