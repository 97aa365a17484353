import gzip
from dataclasses import replace

import nibabel
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scanners import scan, segmented, thickness_of, write_volumes
from support import json_of, write_files

from hpc_retina import UserError, assess, export
from hpc_retina.ingest.oct.export import volume_files
from hpc_retina.tasks.oct_thickness.edits import apply_edits
from hpc_retina.tasks.oct_thickness.line_checks import check_lines
from hpc_retina.tasks.oct_thickness.measurement import measure_thickness
from hpc_retina.tasks.oct_thickness.review import review_volume
from hpc_retina.tasks.oct_thickness.user_tables import match_review, read_review


def from_scanner(volume, boundary=-1, columns=np.s_[:0], shift_px=0):
    lines = volume.boundaries.copy()
    lines[:, boundary, columns] += shift_px
    return replace(volume, boundaries=lines, drawn_by="scanner")


@given(st.integers(0, 20), st.sampled_from(["line", "circle"]))
def test_true_lines_pass(seed, pattern):
    volume = scan(pattern, seed=seed, columns=128)
    doubtful, reason = check_lines(volume.bscans[0], volume, 0)
    assert not reason and not doubtful.any()


@given(st.sampled_from([0, -1]), st.sampled_from([-20, -12, 12, 20]), st.integers(0, 100))
def test_a_millimetre_of_ilm_or_bm_off_its_boundary_is_found(boundary, shift_px, start):
    volume = from_scanner(scan("line", columns=128), boundary, np.s_[start : start + 18], shift_px)
    doubtful, reason = check_lines(volume.bscans[0], volume, 0)
    assert reason.startswith(volume.boundary_names[boundary])
    assert doubtful[start : start + 18].all() and doubtful.sum() < 40


def test_a_bm_that_follows_a_detached_rpe_is_found():
    volume = scan("line", columns=128)
    lift = np.rint(22 * np.exp(-(np.linspace(-5, 5, 128) ** 2))).astype(int)
    bscan = np.stack([np.roll(c, -up) for c, up in zip(volume.bscans[0].T, lift, strict=True)], 1)
    lifted = replace(volume, boundaries=volume.boundaries - lift)
    assert check_lines(bscan, lifted, 0).doubtful[56:72].all()


def test_only_the_stretch_where_a_scanner_s_line_is_wrong_is_left_out():
    def retina(volume, **options):
        reviewed = review_volume(volume, **options)
        return reviewed.shown.flagged.sum(), measure_thickness(reviewed.measured).rows[0]

    raster = scan(scans=25, columns=96)
    flagged, truth = retina(from_scanner(raster))
    assert flagged == 0
    wrong = from_scanner(raster, -1, np.s_[75:], 17)
    flagged, row = retina(wrong)
    assert flagged == 25 and np.isnan(row["outer_nasal"]) and row["measured_share"] < 0.8
    assert [row["centre"], row["outer_temporal"]] == pytest.approx(
        [truth["centre"], truth["outer_temporal"]], abs=0.5
    )
    assert retina(wrong, keep_flagged=True)[1]["outer_nasal"] > truth["outer_nasal"] + 20
    flagged, row = retina(wrong, decisions=dict.fromkeys(range(25), "accept"))
    assert (flagged, row["measured_share"]) == (0, 1)


@pytest.mark.parametrize(
    ("table", "outcome"),
    [
        (
            "Review\nID;Scan;Decision\n7;2;Accept\n7;3;\n7;4,0;REJECTED\n",
            {2: "accept", 4: "reject"},
        ),
        ("id,scan,decision\n007,1,accept\n007,1,reject", "earlier row"),
        ("id,scan,decision\n007,5,accept", "scans 0 to 4"),
        ("id,scan,decision\n007,1,yes", "is no decision"),
        ("id,scan,decision\n007,,reject", "not a B-scan"),
        ("id,scan,decision\n007,1,", "gives no decision"),
    ],
)
def test_a_table_of_decisions_is_read_as_saved_or_refused_by_row(tmp_path, table, outcome):
    path = write_files(tmp_path, {"r.csv": table}) / "r.csv"
    if isinstance(outcome, dict):
        assert match_review(read_review(path), {"007": (5, 64)}) == {"007": outcome}
    else:
        with pytest.raises(UserError, match=outcome):
            match_review(read_review(path), {"007": (5, 64)})


@pytest.mark.parametrize(
    ("table", "outcome"),
    [
        ("Scan;Column;ILM\n1;3;20,5\n1;4;\n", [20.5, np.nan]),
        ("scan,column,ILM\n1,3,20500", "row 2: ilm is '20500'"),
        ("scan,column,ILM\n1,3,twenty", "Write a number"),
        ("scan,column,ILM\n5,3,20", "whole number from 0 to 4"),
        ("scan,column,ILM\n1,3,20\n1,3,21", "a later row"),
        ("scan,column,ILM\n1,3,20,5", "more cells"),
        ("scan,column,ILM,BM new\n1,3,20,90", "has a column bm_new"),
        ("scan,column,top\n1,3,20", "no header row"),
    ],
)
def test_a_table_of_edits_is_read_as_saved_or_refused_by_row(tmp_path, table, outcome):
    path = write_files(tmp_path, {"a.csv": table}) / "a.csv"
    if isinstance(outcome, str):
        with pytest.raises(UserError, match=outcome):
            apply_edits(scan(), [path])
        return
    expected = scan().boundaries.copy()
    expected[1, 0, 3:5] = outcome
    boundaries, edited = apply_edits(scan(), [path])
    np.testing.assert_array_equal(boundaries, expected)
    assert np.flatnonzero(edited).tolist() == [1]


def test_painting_labels_moves_only_the_boundary_that_was_painted(tmp_path):
    files = dict(volume_files(segmented(scan()), "a", masks=False, nifti=True))
    paths = [write_files(tmp_path, files) / name for name in files]
    boundaries, edited = apply_edits(scan(), paths)
    np.testing.assert_array_equal(boundaries, scan().boundaries)
    assert not edited.any()
    image = nibabel.Nifti1Image.from_bytes(gzip.decompress(files["labels/a.nii.gz"]))
    labels = np.asarray(image.dataobj).copy()
    bm = round(scan().boundaries[2, -1, 10])
    labels[10, bm : bm + 6, 2] = 7
    nibabel.save(nibabel.Nifti1Image(labels, image.affine), tmp_path / "labels/a.nii.gz")
    boundaries, edited = apply_edits(scan(), paths)
    assert np.argwhere(boundaries != scan().boundaries).tolist() == [[2, 7, 10]]
    assert boundaries[2, 7, 10] == bm + 6 and np.flatnonzero(edited).tolist() == [2]


def test_edits_and_decisions_come_back_marked_and_change_only_the_thickness(tmp_path):
    volumes = [scan("line", seed=seed) for seed in range(4)]
    results = [segmented(v, 1, flagged=[0] if n in (0, 1) else []) for n, v in enumerate(volumes)]
    scans = write_volumes(tmp_path / "scans", volumes)
    lines = write_volumes(tmp_path / "lines", results, scans)
    folder = export(lines, out=tmp_path / "export")
    edited = folder / f"boundaries/{volumes[0].id}.csv"
    pd.read_csv(edited).eval("BM = BM + 10").to_csv(edited, index=False)
    review = f"id,scan,decision\n{volumes[1].id},0,accept\n{volumes[2].id},0,reject"
    options = {"edits": folder, "review": write_files(tmp_path, {"r.csv": review}) / "r.csv"}
    out = assess(lines, **options, out=tmp_path / "out")
    truth = [3.9 * np.ptp(volume.boundaries, axis=1).mean() for volume in volumes]
    table, by_scan = thickness_of(out), pd.read_csv(out / "scans.csv").fillna("")
    np.testing.assert_allclose(table["mean"], np.add(truth, [39, 0, np.nan, 0]), atol=0.01)
    assert table["edited_scans"].tolist() == by_scan["edited"].tolist() == [1, 0, 0, 0]
    assert by_scan["decision"].tolist() == ["", "accept", "reject", ""]
    assert by_scan["reason"].tolist() == ["", "", "rejected in review", ""]
    errors = json_of(out / "metrics.json")["errors"]["model against grader"]["boundaries"]
    assert errors["BM"]["unsigned_px"]["value"] == pytest.approx(1)
    with pytest.raises(UserError, match="is not an export of"):
        assess(scans, edits=folder, out=tmp_path / "other")
    with pytest.raises(UserError, match="holds no raster"):
        assess(lines, fovea="middle", out=tmp_path / "other")
    edited.write_text(edited.read_text() + "\n")
    with pytest.raises(UserError, match=r"\(edits\) is not the same"):
        assess(lines, **options, out=out)
