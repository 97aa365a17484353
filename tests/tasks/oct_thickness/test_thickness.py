import shutil
from dataclasses import replace
from itertools import pairwise

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scanners import scan, segmented, thickness_of, vol, write_volumes
from support import json_of, write_files

from hpc_retina import UserError, assess, export, ingest, open_set
from hpc_retina.phantoms.oct import BOUNDARIES, Eye
from hpc_retina.tasks.oct_thickness.agreement import layer_dice
from hpc_retina.tasks.oct_thickness.etdrs import Place
from hpc_retina.tasks.oct_thickness.measurement import measure_thickness
from hpc_retina.tasks.oct_thickness.review import review_volume
from hpc_retina.tasks.oct_thickness.user_tables import match_foveas, read_foveas

OFF_CENTRE = (430, -310)
LAYERS = [f"{upper} to {lower}" for upper, lower in pairwise(BOUNDARIES)]
QUADRANTS = {"nasal": 0, "superior": 90, "temporal": 180, "inferior": 270}


def raster(laterality="right", seed=0, fovea_um=OFF_CENTRE):
    return scan("volume", laterality, seed, 49, 96, fovea_um)


def true_sectors(eye):
    """Each sector's (7,) layers, integrated in polar coordinates from the phantom's formula."""

    def mean(near, far, middle, half):
        shares = (np.arange(60) + 0.5) / 60
        radius = np.sqrt(near**2 + shares * (far**2 - near**2))[:, None]
        turn = np.radians(middle - half + 2 * half * shares)
        return eye.thickness_um(radius * np.cos(turn), radius * np.sin(turn)).mean(axis=(1, 2))

    rings = {"inner": (500, 1500), "outer": (1500, 3000)}
    return {"centre": mean(0, 500, 0, 180)} | {
        f"{ring}_{side}": mean(*radii, middle, 45)
        for ring, radii in rings.items()
        for side, middle in QUADRANTS.items()
    }


def rows_of(volume, centre="detect", keep_flagged=False):
    measured = review_volume(volume, keep_flagged=keep_flagged).measured
    return {row["layer"]: row for row in measure_thickness(measured, centre).rows}


def assert_true(rows, eye):
    for sector, layers in true_sectors(eye).items():
        assert rows["ILM to BM"][sector] == pytest.approx(layers.sum(), abs=2), sector
        assert [rows[name][sector] for name in LAYERS] == pytest.approx(layers, abs=2), sector


def test_sectors_from_vol_files_are_right_to_2_um_in_both_eyes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {f"{eye}.vol": vol(raster(eye)) for eye in ("left", "right")}
    files |= {f"{eye}-disc.vol": vol(scan("circle", eye, columns=192)) for eye in ("left", "right")}
    scans = ingest(write_files(tmp_path / "in", files), out=tmp_path / "scans")
    out = assess(scans, out=tmp_path / "it's 100% $o")
    table = pd.read_csv(out / "thickness.csv").replace(
        {"layer": {"OPL/ONL to PR1": LAYERS[4], "PR1 to RPE": LAYERS[5], "RPE to BM": LAYERS[6]}}
    )
    assert set(table["unit"]) == {"um"} and table["empty_because"].isna().all()
    for eye in ("left", "right"):
        assert_true(table[table["id"] == eye].set_index("layer").to_dict("index"), Eye(0))
        fibres = thickness_of(out, LAYERS[0]).loc[f"{eye}-disc"]
        for side, middle in {
            "temporal": 0,
            "superior": 90,
            "nasal": 180,
            "inferior": 270,
            "nasal_inferior": 247.5,
        }.items():
            half = 22.5 if "_" in side else 45
            truth = Eye(0).circle_thickness_um(np.linspace(middle - half, middle + half, 500))
            assert fibres[side] == pytest.approx(truth[0].mean(), abs=0.5), side
    profiles = pd.read_csv(out / "profiles.csv").query("layer == 'ILM to BM'").filter(like="deg_")
    truth = Eye(0).circle_thickness_um(np.arange(0, 360, 5)).sum(axis=0)
    np.testing.assert_allclose(profiles, [truth] * 2, atol=1)
    with h5py.File(out / "maps.h5") as maps:
        truth = Eye(0).thickness_um(np.array(2000), np.array(1000)).sum()
        assert [maps[eye][0, 20, 50] for eye in ("left", "right")] == pytest.approx(
            [truth] * 2, abs=1
        )
    assert {"maps.pdf", "profiles.pdf", "volumes.pdf", "least_trusted.pdf"} <= set(
        json_of(out / "metrics.json")["files"]
    )


@settings(max_examples=6)
@given(
    st.integers(1, 99),
    st.sampled_from(["left", "right"]),
    *[st.integers(-550, 550)] * 2,
    st.integers(0, 359),
)
def test_sectors_follow_the_fovea_however_the_raster_is_turned(seed, laterality, x, y, degrees):
    volume, turn = raster(laterality, seed, (x, y)), np.exp(1j * np.radians(degrees))
    places = (volume.positions[..., 0] + 1j * volume.positions[..., 1]) * turn
    fovea = complex(x, y) * turn
    side = 1 if laterality == "right" else -1
    layers = Eye(seed).thickness_um(side * (places - fovea).real, -(places - fovea).imag)
    lines = np.cumsum([0 * layers[0], *layers], axis=0).transpose(1, 0, 2) / volume.spacing.axial_um
    turned = replace(
        volume, positions=np.stack([places.real, places.imag], axis=-1), boundaries=lines
    )
    assert_true(rows_of(turned), Eye(seed))


@pytest.mark.parametrize("laterality", ["left", "right"])
def test_sectors_are_right_with_b_scans_400_um_apart(laterality):
    assert_true(rows_of(scan("volume", laterality, 0, 19, 96, OFF_CENTRE)), Eye(0))


def test_sides_that_are_not_stated_are_not_guessed():
    plain = replace(raster(), positions=None)
    assert_true(rows_of(replace(plain, order="inferior-first")), Eye(0))
    assert_true(
        rows_of(replace(plain, order="superior-first", boundaries=plain.boundaries[::-1])), Eye(0)
    )
    row = rows_of(replace(plain, laterality=""))["ILM to BM"]
    assert np.isnan([row[f"inner_{side}"] for side in QUADRANTS]).all()
    assert row["centre"] == pytest.approx(true_sectors(Eye(0))["centre"].sum(), abs=2)
    assert "eye is not stated" in row["empty_because"] and "order" in row["empty_because"]
    circle = scan("circle", "left", columns=192)
    truth, bare = rows_of(circle)[LAYERS[0]], replace(circle, positions=None)
    assert rows_of(replace(bare, order="TSNIT"))[LAYERS[0]] == pytest.approx(truth)
    assert rows_of(replace(bare, order="NITSN"))[LAYERS[0]]["nasal"] == pytest.approx(
        truth["temporal"]
    )
    assert np.isnan(rows_of(bare)[LAYERS[0]]["superior"])
    row = rows_of(replace(circle, laterality=""))[LAYERS[0]]
    assert np.isnan(row["nasal"]) and row["superior"] == pytest.approx(truth["superior"])


def test_without_spacing_thickness_is_in_pixels_and_has_no_grid():
    known = rows_of(raster())["ILM to BM"]
    row = rows_of(replace(raster(), spacing=type(raster().spacing)()))["ILM to BM"]
    assert (row["unit"], row["mean"]) == ("px", pytest.approx(known["mean"] / 3.9))
    assert "centre" not in row and "spacing" in row["empty_because"]


def test_a_sector_that_is_too_little_covered_is_empty_with_its_reason():
    row = rows_of(raster(fovea_um=(1500, 0)))["ILM to BM"]
    assert np.isnan(row["outer_nasal"]) and "outer_nasal: only" in row["empty_because"]
    assert row["outer_temporal"] == pytest.approx(
        true_sectors(Eye(0))["outer_temporal"].sum(), abs=2
    )
    assert "apart" in rows_of(scan(scans=9))["ILM to BM"]["empty_because"]


def test_flagged_scans_are_bridged_if_few_and_never_measured():
    def spoilt(*scans):
        volume = segmented(raster(), flagged=scans)
        volume.boundaries[list(scans), 0] -= 50
        return volume

    assert_true(rows_of(spoilt(10, 26, 34)), Eye(0))
    assert "unflagged B-scans" in rows_of(spoilt(25, 26, 27))["ILM to BM"]["empty_because"]
    row = rows_of(spoilt(*range(10, 16)))["ILM to BM"]
    assert np.isnan(row["outer_inferior"]) and np.isfinite(row["outer_superior"])
    assert (
        rows_of(spoilt(10), keep_flagged=True)["ILM to BM"]["outer_inferior"]
        > true_sectors(Eye(0))["outer_inferior"].sum() + 10
    )


def test_columns_where_a_boundary_is_not_seen_are_never_filled_in():
    def with_hole(radius_um, centre_um=OFF_CENTRE, flagged=()):
        volume = segmented(raster(), flagged=flagged)
        hole = np.linalg.norm(volume.positions - centre_um, axis=-1) < radius_um
        volume.boundaries[:, 0][hole] = np.nan
        return rows_of(volume, Place(whole["fovea_scan"], whole["fovea_column"])), hole

    whole = rows_of(raster())["ILM to BM"]
    assert whole["measured_share"] == whole["centre_measured_share"] == 1
    for flagged in ((), (26,)):
        rows, hole = with_hole(140, flagged=flagged)
        assert np.isnan([rows["ILM to BM"][name] for name in ("centre", "volume_mm3")]).all()
        assert "centre: only" in rows["ILM to BM"]["empty_because"]
        assert np.isfinite([rows["ILM to BM"]["inner_nasal"], rows[LAYERS[-1]]["centre"]]).all()
    rows, hole = with_hole(300, (2400, 0))
    assert rows["ILM to BM"]["measured_share"] == pytest.approx(1 - hole.mean())
    assert_true(rows, Eye(0))


def test_the_centre_is_not_made_up_from_the_b_scans_beside_a_wide_gap():
    dense = scan("volume", "right", 0, 121, 96)
    narrow, wide = (
        rows_of(segmented(dense, flagged=scans), "middle")["ILM to BM"]
        for scans in ([60], range(58, 63))
    )
    assert narrow["centre_measured_share"] == pytest.approx(0.92, abs=0.02)
    assert np.isfinite(narrow["centre"]) and np.isnan(wide["centre"])


def test_volumes_are_thickness_times_area():
    row, truth = rows_of(raster())["ILM to BM"], true_sectors(Eye(0))
    areas = {"centre": np.pi / 4, "inner": np.pi / 2, "outer": np.pi * 27 / 16}
    volumes = {name: areas[name.split("_")[0]] * truth[name].sum() / 1000 for name in truth}
    assert {name: row[f"{name}_mm3"] for name in truth} == pytest.approx(volumes, rel=0.005)
    assert row["volume_mm3"] == pytest.approx(sum(volumes.values()), rel=0.005)
    in_pixels = replace(raster(), spacing=raster().spacing._replace(axial_um=None))
    assert "volume_mm3" not in rows_of(in_pixels)["ILM to BM"]


def test_a_flat_retina_or_an_optic_cup_has_no_fovea_unless_one_is_given():
    volume = raster()
    flat = replace(volume, boundaries=np.broadcast_to(volume.boundaries[:1, :, :1], (49, 8, 96)))
    lines = volume.boundaries.copy()
    lines[:, 0] -= 3 * (lines[:, 1] - lines[:, 0])
    x, y = np.moveaxis(volume.positions - OFF_CENTRE, -1, 0)
    bundles = volume.boundaries[:, ::7].copy()
    bundles[:, 0] -= 16 * y**2 / (x**2 + y**2 + 500**2)
    disc = replace(volume, boundaries=bundles, boundary_names=("ILM", "BM"))
    for one in (flat, replace(volume, boundaries=lines), disc):
        assert "no foveal pit" in rows_of(one)["ILM to BM"]["empty_because"]
    for centre, source in (("middle", "middle"), (Place(24, 47), "given")):
        row = rows_of(flat, centre)["ILM to BM"]
        assert (row["fovea"], row["centre"]) == (source, pytest.approx(row["mean"]))


def test_a_fovea_is_found_under_an_oedema_and_from_two_boundaries():
    volume = raster()
    truth = rows_of(volume)["ILM to BM"]
    swollen = volume.boundaries.copy()
    swollen[:, :5] -= (
        60 * np.exp(-((volume.positions - (700, 0)) ** 2).sum(axis=-1) / 900**2)[:, None]
    )
    bare = replace(volume, boundaries=volume.boundaries[:, ::7], boundary_names=("ILM", "BM"))
    for one in (replace(volume, boundaries=swollen), bare):
        row = rows_of(one)["ILM to BM"]
        assert (row["fovea_scan"], row["fovea_column"]) == pytest.approx(
            (truth["fovea_scan"], truth["fovea_column"]), abs=0.2
        )


@pytest.mark.parametrize(
    ("table", "outcome"),
    [
        ("Foveas\nID;Fovea scan;Fovea column\n7;2,5;30\nb;;\n", {"007": (2.5, 30)}),
        ("id,layer,fovea_scan,fovea_column\n007,x,1,2\n007,y,1,2", {"007": (1, 2)}),
        ("id,scan,column\n007,1,2\n007,1,3", "earlier row"),
        ("id,scan,column\n007,5,2", "scans 0 to 4"),
        ("id,scan,column\n007,1,0.2", "very edge"),
        ("id,scan,column\n007,1,", "not a scan and a column"),
        ("id,scan,column\n007,1,5,2", "more cells"),
        ("id,scan,column\nc,1,2", "not the id"),
        ("id,x,y\n007,1,2", "no header row"),
    ],
)
def test_a_table_of_foveas_is_read_as_saved_or_refused_by_row(tmp_path, table, outcome):
    path, sizes = write_files(tmp_path, {"f.csv": table}) / "f.csv", {"007": (5, 64), "b": (5, 64)}
    if isinstance(outcome, dict):
        assert match_foveas(read_foveas(path), sizes) == outcome
    else:
        with pytest.raises(UserError, match=outcome):
            match_foveas(read_foveas(path), sizes)


def test_dice_is_the_overlap_of_areas_where_both_lines_are_drawn():
    drawn = np.array([[[10.0, 10, np.nan], [20, 20, 20]]])
    found = np.array([[[15.0, np.nan, 0], [25, np.nan, 90]]])
    assert layer_dice(found, drawn, ["a", "b"]) == {"a to b": pytest.approx(2 * 5 / (10 + 20))}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Six labelled line scans and a raster, and their segmentation with known errors."""
    folder = tmp_path_factory.mktemp("cohort")
    volumes = [scan("line", seed=seed) for seed in range(6)]
    volumes = [replace(v, second_boundaries=v.boundaries - 1) for v in volumes]
    volumes = [replace(v, row={**v.row, "centre": 3}) for v in volumes]
    volumes[2] = replace(volumes[2], id="=<b>$x^$")
    dense = replace(raster(seed=9), row={**raster(seed=9).row, "centre": 4})
    volumes.append(replace(dense, boundaries=None, boundary_names=(), drawn_by=""))
    results = [segmented(volumes[0], 9, seen=True), segmented(volumes[1], -4, flagged=[0])]
    results += [*(segmented(v, 1) for v in volumes[2:6]), segmented(dense, flagged=[3])]
    write_volumes(folder / "segmented", results, write_volumes(folder / "scans", volumes))
    return folder


def test_errors_leave_out_seen_patients_keep_flagged_scans_and_stand_beside_a_grader_s(
    cohort, capsys
):
    write_files(cohort, {"foveas.csv": "id,scan,column\nphantom009_right_volume,24,47"})
    out = assess(cohort / "segmented", fovea=cohort / "foveas.csv", out=cohort / "results")
    metrics = json_of(out / "metrics.json")
    model, second = (own["boundaries"]["ILM"] for own in metrics["errors"].values())
    assert [
        model[name]["value"] for name in ("unsigned_px", "signed_px", "unsigned_um")
    ] == pytest.approx([1.6, 0, 1.6 * 3.9], abs=1e-4)
    assert model["unsigned_px"]["low"] < 1.6 < model["unsigned_px"]["high"]
    assert model["within_95"]["value"] == 0  # each line is off by two standard deviations or more
    assert second["signed_px"]["value"] == pytest.approx(-1)
    assert "trained or validated on their patient or scan: 1." in capsys.readouterr().out
    assert "phantom000" not in set(pd.read_csv(out / "errors.csv")["patient"])
    table = thickness_of(out)
    assert table["flagged_scans"].tolist() == [0, 1, 0, 0, 0, 0, 1] and "'=<b>$x^$" in table.index
    assert (
        np.isnan(table["mean"].iloc[1])
        and table["empty_because"].iloc[1] == "every B-scan is flagged"
    )
    assert table.iloc[-1][["fovea", "fovea_scan"]].tolist() == ["given", 24]
    assert table["label_centre"].tolist() == [3] * 6 + [4] and table["centre"].count() == 1
    page = (out / "report.html").read_text()
    worst = page[page.index("Largest errors") :]
    assert "<b>" not in page and worst.index("phantom001") < worst.index("&lt;b&gt;")
    assert len(pd.read_csv(out / "scans.csv")) == 55


def test_one_copy_of_a_training_scan_keeps_its_whole_patient_out_of_the_errors(tmp_path):
    volumes = [scan("line", seed=seed) for seed in range(3)]
    volumes[1] = replace(volumes[1], row={**volumes[1].row, "patient": volumes[0].row["patient"]})
    results = [segmented(volume, seen=volume is volumes[0]) for volume in volumes]
    lines = write_volumes(tmp_path / "lines", results, write_volumes(tmp_path / "scans", volumes))
    out = assess(lines, where=f"id={volumes[1].id},{volumes[2].id}", out=tmp_path / "out")
    assert set(pd.read_csv(out / "errors.csv")["id"]) == {volumes[2].id}


def test_a_segmentation_that_was_moved_apart_needs_its_reference_for_errors(cohort, tmp_path):
    moved = shutil.copytree(cohort / "segmented", tmp_path / "moved")
    one = {"where": "id=phantom003_right_line"}
    alone = json_of(assess(moved, **one, out=tmp_path / "alone") / "metrics.json")
    assert not alone["errors"] and "--reference" in alone["summary"][-1]
    named = assess(moved, **one, reference=cohort / "scans", out=tmp_path / "named")
    assert json_of(named / "metrics.json")["counts"]["scored"] == 1
    other = write_volumes(
        tmp_path / "other", [replace(scan("line", "left"), id="phantom003_right_line")]
    )
    with pytest.raises(UserError, match="holds none of the scans"):
        assess(moved, reference=other, out=tmp_path / "wrong")


def test_what_cannot_be_assessed_is_refused_with_the_next_move(cohort, tmp_path):
    for options, message in [
        ({"where": "pattern=volume"}, "Run `hpc-retina segment`"),
        ({"sample": 100}, "--sample is for .*, and this is an OCT set"),
        ({"reference": cohort / "scans"}, "Leave out --reference"),
        ({"fovea": "centre"}, "is not a file"),
        ({"review": "none.csv"}, "is not a file"),
        ({"edits": tmp_path}, "Give the folder that `hpc-retina export` wrote"),
    ]:
        with pytest.raises(UserError, match=message):
            assess(cohort / "scans", **options, out=tmp_path / "out")


def test_a_segmentation_exports_and_opens_with_its_flags(cohort, tmp_path):
    folder = export(cohort / "segmented", where="pattern=volume", out=tmp_path / "out")
    table = pd.read_csv(folder / pd.read_csv(folder / "volumes.csv")["boundaries_file"][0])
    assert set(table.query("flagged")["scan"]) == {3} and set(table["BM (SD)"]) == {0.5}
    item = open_set(cohort / "segmented")[6]
    assert item["flagged"].nonzero().tolist() == [[3]] and "bscans" not in item
