import io
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scanners import (
    HOSPITAL_ID,
    SECRETS,
    dicom,
    e2e,
    radial_and_circles,
    scan,
    tiff,
    topcon,
    vol,
    volumes_of,
)
from scipy.io import savemat
from support import encoded, skipped_of, write_eyes, write_files

from hpc_retina import UserError, degrade, export, ingest, open_set
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.catalogue import Item
from hpc_retina.ingest.oct.files import read_item
from hpc_retina.ingest.sources import Entry
from hpc_retina.metrics.duplicates import matches_any
from hpc_retina.store.bscans import intensities
from hpc_retina.tasks.oct_layers.framing import columns_in_turn

WRITERS = {
    "vol": vol,
    "e2e": lambda volume: e2e((HOSPITAL_ID, volume)),
    "dcm": dicom,
    "fda": topcon,
    "tif": lambda volume: tiff(volume.bscans),
}


@pytest.fixture(scope="session")
def real_scans(real_data):
    return real_data.parent / "oct"


def centred(positions):
    return positions - positions.mean(axis=(0, 1))


@pytest.mark.parametrize("suffix", ["vol", "e2e", "dcm"])
def test_a_scanner_s_files_keep_their_pixels_pattern_eye_and_places(made, suffix):
    truths = {
        f"{pattern}{number}": scan(pattern, eye)
        for pattern in ("line", "volume", "circle")
        for number, eye in enumerate(("left", "right"))
    }
    stored = volumes_of(
        made({f"{n}.{suffix.upper()}": WRITERS[suffix](v) for n, v in truths.items()})
    )
    for name, truth in truths.items():
        volume, in_degrees = stored[name], suffix == "e2e"
        assert (volume.pattern, volume.laterality) == (truth.pattern, truth.laterality)
        shown = np.stack([intensities(bscan) for bscan in volume.bscans])
        np.testing.assert_allclose(shown[:, 5:], truth.bscans[:, 5:] / 255, atol=0.002)
        expected = (truth.spacing.axial_um, None, None) if in_degrees else truth.spacing
        assert volume.spacing == pytest.approx(expected, abs=0.01)
        unit = truth.spacing.lateral_um if in_degrees else 1
        np.testing.assert_allclose(
            centred(volume.positions) * unit, centred(truth.positions), atol=3
        )
        assert matches_any([volume.row["fingerprint"]], [truth.row["fingerprint"]]).all()
        if suffix != "dcm":
            np.testing.assert_array_equal(volume.boundaries, truth.boundaries)
            assert (volume.boundary_names[::7], volume.drawn_by) == (("ILM", "BM"), "scanner")


def test_invalid_floats_are_padding(made):
    volume = volumes_of(made({"a.vol": vol(scan("line"))}))["a"]
    assert (intensities(volume.bscans[0], fill=-1) == -1).sum() == 5 * 8


def test_no_header_field_leaves_its_file_and_one_patient_has_one_hash(made, capsys):
    files = {f"{suffix}.{suffix}": WRITERS[suffix](scan()) for suffix in ("vol", "e2e", "dcm")}
    out = made(files | {f"cut.{name[:3]}": data[:-500] for name, data in files.items()})
    written = capsys.readouterr().out.encode() + b"".join(
        path.read_bytes() for path in out.rglob("*.*")
    )
    assert not [s for s in SECRETS for code in ("utf-8", "latin-1") if s.encode(code) in written]
    assert len({volume.row["patient"] for volume in volumes_of(out).values()}) == 1
    assert (
        all("cut short" in reason for reason in skipped_of(out).values())
        and len(skipped_of(out)) == 3
    )


@pytest.mark.parametrize("suffix", WRITERS)
@given(share=st.floats(0, 1))
def test_a_file_cut_anywhere_is_refused_or_still_whole(suffix, share):
    data = WRITERS[suffix](scan())
    data = data[: int(share * (len(data) - 1))]
    item = Item(Entry(f"a.{suffix}", len(data), 0, "", ()), {}, {})
    try:
        (reading,) = read_item(item, None, lambda entry: data, print).values()
    except Unusable:
        return
    np.testing.assert_array_equal(reading.volume.bscans, scan().bscans)


def test_an_e2e_file_gives_each_series_of_each_patient(made):
    data = e2e(("A", scan()), ("A", scan("circle", "left")), ("B", scan("line", seed=1)))
    stored = volumes_of(
        made({"clinic.e2e": data}, pattern="(clinic)", lateral_um=scan().spacing[1])
    )
    assert [(v.id, v.pattern, v.laterality) for v in stored.values()] == [
        ("clinic#1", "volume", "right"),
        ("clinic#2", "circle", "left"),
        ("clinic#3", "line", "right"),
    ]
    first, second, third = (volume.row["patient"] for volume in stored.values())
    assert first == second != third
    assert stored["clinic#1"].spacing == pytest.approx(scan().spacing, rel=1e-3)


def test_one_given_spacing_is_not_taken_for_every_series_of_a_file(made):
    circle, sparse, fine = scan("circle"), scan(scans=3), scan(columns=128)
    files = {
        "a.e2e": e2e(("A", circle), ("A", scan()), ("A", sparse)),
        "b.e2e": e2e(("B", scan()), ("B", fine)),
    }
    _, lateral_um, between_um = scan().spacing
    stored = volumes_of(made(files, lateral_um=lateral_um, between_scans_um=between_um))
    for name, truth in {
        "a#1": circle,
        "a#2": scan(),
        "a#3": sparse,
        "b#1": scan(),
        "b#2": fine,
    }.items():
        found, true = np.array([stored[name].spacing, truth.spacing], float)
        np.testing.assert_allclose(found, true, rtol=1e-3)


def test_the_circles_that_end_a_radial_scan_are_circles_of_their_own_size(made):
    circle = scan("circle", "left")
    circles = [replace(circle, positions=circle.positions * size) for size in (1, 1.2, 1.4)]
    radial, *stored = volumes_of(
        made({"a.vol": radial_and_circles([scan("line", "left")] * 2, circles)})
    ).values()
    assert (radial.pattern, radial.shape[0]) == ("radial", 2)
    assert [(one.pattern, one.order) for one in stored] == [("circle", "TSNIT")] * 3
    assert [one.spacing.lateral_um / circle.spacing.lateral_um for one in stored] == pytest.approx(
        [1, 1.2, 1.4], rel=1e-3
    )


@pytest.mark.parametrize("eye", ["left", "right"])
def test_a_circle_s_positions_tell_a_model_where_it_starts_and_which_way_it_runs(made, eye):
    circle, orders = scan("circle", eye), ("TSNIT", "TINST", "NSTIN", "NITSN")
    files = {
        order: dicom(replace(circle, positions=circle.positions[:, columns_in_turn(order, 64)]))
        for order in orders
    }
    assert {name: one.order for name, one in volumes_of(made(files)).items()} == {
        order: order for order in orders
    }


def test_a_converter_s_made_up_places_and_spacings_are_not_believed(made):
    axial_um, lateral_um, _ = spacing = scan().spacing
    files = {
        name: dicom(replace(scan(), spacing=type(spacing)(*own)), "counted")
        for name, own in {"a": spacing, "b": (2, 2), "c": (lateral_um, axial_um)}.items()
    }
    true, twice, swapped = volumes_of(made(files)).values()
    assert true.positions is None and true.spacing == pytest.approx((axial_um, lateral_um, None))
    assert twice.spacing == swapped.spacing == (None, None, None)
    told = volumes_of(made({}, "told", between_scans_um=120, scan_order="superior-first"))["a"]
    assert (told.pattern, told.order, told.spacing[2]) == ("volume", "superior-first", 120)


def test_burnt_in_names_and_interleaved_channels_are_skipped(made):
    files = {
        "good.tif": tiff(scan().bscans, description="ImageJ=1.54\nimages=5\nslices=5\n"),
        "two.tif": tiff(scan().bscans[:4], description="ImageJ=1.54\nchannels=2\nslices=2\n"),
        "named": dicom(scan(), change=lambda header: header.update({"BurnedInAnnotation": "YES"})),
    }
    skipped = skipped_of(made(files))
    assert len(skipped) == 2
    assert "hyperstack" in skipped["two.tif"] and "who the patient is" in skipped["named"]


def test_a_stack_of_fractions_keeps_its_shades(made):
    shades = scan().bscans / scan().bscans.max()
    stored = volumes_of(made({"a.tif": tiff((3 * shades).astype(np.float32))}))["a"]
    np.testing.assert_allclose(stored.bscans / 65535, shades, atol=1e-4)


def test_a_guess_that_makes_two_patients_of_one_header_s_is_refused(made, capsys):
    files = {f"visit{n}_right.vol": vol(scan("line", seed=n)) for n in (1, 2)}
    files["other_right.vol"] = vol(scan("line"), "another")
    with pytest.raises(UserError, match=r"visit1_right.vol and visit2_right.vol name one person"):
        made(files, shard_size=1, out="guessed")
    volumes = volumes_of(made(files, pattern="(?P<eye>left|right)", out="by headers"))
    assert volumes["visit1_right"].row["patient"] == volumes["visit2_right"].row["patient"]
    out = made(files, pattern="(.+)_")
    problems = pd.read_csv(out / "label_problems.csv")
    assert problems[["problem", "file"]].values.tolist() == [
        ["patient differs", "visit2_right.vol"]
    ]
    assert "both trained and scored on: 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "usable"),
    [
        (["s1_0930", "s2_0931", "s3_0935"], True),
        (["s1_0930", "s2_0931", "s4_0935"], False),
        (["s1", "s2", "s2 (1)"], False),
        (["1_1", "1_2", "2_1", "2_2"], False),
        (["9F3A21C0", "A07B11E0", "B1C2D3E0"], False),
    ],
)
def test_a_folder_is_a_raster_only_if_its_names_give_the_order(made, names, usable):
    page = encoded(Image.fromarray(scan().bscans[0]))
    files = {f"a/{name}.png": page for name in names} | {"b/1.png": page, "b/2.png": page}
    assert ("a" in volumes_of(made(files, by_folder=True, between_scans_um=100))) == usable


def test_dicom_spacing_is_read_where_it_is_and_never_guessed(made):
    def shared(header):
        header.SharedFunctionalGroupsSequence = header.PerFrameFunctionalGroupsSequence[:1]
        header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SliceThickness = 0.015
        del header.PerFrameFunctionalGroupsSequence

    def uneven(header):
        header.PerFrameFunctionalGroupsSequence[2].PixelMeasuresSequence[0].PixelSpacing[0] = 0.007

    files = {
        "patient": dicom(scan(), "patient"),
        "shared": dicom(scan(), None, shared),
        "uneven": dicom(scan(), change=uneven),
    }
    stored = volumes_of(made(files))
    np.testing.assert_allclose(
        centred(stored["patient"].positions), centred(scan().positions), atol=1
    )
    assert stored["shared"].spacing == pytest.approx((*scan().spacing[:2], None))
    assert (stored["shared"].pattern, stored["uneven"].spacing.axial_um) == ("line", None)


def test_a_table_corrects_spacing_and_sets_splits_while_flags_only_fill_gaps(made, tmp_path):
    lateral = f"{1.1 * scan().spacing.lateral_um:.4f}".replace(".", ",")
    table = f"File;Split;Eye;Lateral um\nlong.vol;test;OS;{lateral}\nstack;val;OS;\n"
    files = {"long.vol": vol(scan()), "stack.tif": tiff(scan().bscans), "t.csv": table}
    out = made(files, labels=tmp_path / "in/t.csv", axial_um=2, between_scans_um=100)
    long, stack = volumes_of(out).values()
    assert long.spacing == pytest.approx(np.multiply(scan().spacing, (1, 1.1, 1.1)), rel=1e-4)
    assert (stack.spacing, stack.pattern, stack.laterality) == ((2, None, 100), "volume", "left")
    assert (long.row["split"], stack.row["split"], long.laterality) == ("test", "val", "right")
    assert list(pd.read_csv(out / "label_problems.csv")["problem"]) == ["eye differs"]
    for cell in ("0.0114", "about 11"):
        with pytest.raises(UserError, match=r"lateral_um of long\.vol"):
            made({"t.csv": f"file,lateral_um\nlong,{cell}"}, "other", labels=tmp_path / "in/t.csv")


def test_a_folder_is_stacked_in_number_order_and_never_with_a_b_scan_missing(made):
    pages = {f"scan{8 + n}.png": encoded(Image.fromarray(b)) for n, b in enumerate(scan().bscans)}
    files = {
        f"{folder}/{name}": page
        for folder in ("whole", "gap", "bad")
        for name, page in pages.items()
    }
    del files["gap/scan10.png"]
    out = made(files | {"bad/scan9.png": pages["scan9.png"][:300]}, by_folder=True)
    np.testing.assert_array_equal(volumes_of(out)["whole"].bscans, scan().bscans)
    assert "missing after scan9" in skipped_of(out)["gap"] and "scan9.png" in skipped_of(out)["bad"]


def test_duke_s_whole_volumes_have_rows_from_0_and_unlabelled_scans(made):
    truth = scan(scans=61, columns=32)
    lines = np.full((8, 32, 61), np.nan)
    lines[..., 30] = truth.boundaries[30].round() + 1
    files = {}
    for name, kept in (("Subject_02.mat", slice(None)), ("Subject_05.mat", slice(25, 36))):
        own = {
            "images": np.moveaxis(truth.bscans[kept], 0, 2).astype(float),
            "manualLayers1": lines[..., kept],
        }
        savemat(buffer := io.BytesIO(), own | {"manualLayers2": lines[..., kept] + 2})
        files[name] = buffer.getvalue()
    with pytest.raises(UserError, match="--dataset duke-dme"):
        made(files)
    whole, sparse = volumes_of(made(files, dataset="duke-dme", between_scans_um=120)).values()
    np.testing.assert_array_equal(whole.bscans, truth.bscans)
    np.testing.assert_array_equal(whole.boundaries[30], truth.boundaries[30].round())
    assert np.nanmean(whole.second_boundaries - whole.boundaries) == 2
    assert (whole.pattern, whole.labelled.sum(), sparse.pattern) == ("volume", 1, "line")


def test_an_export_with_masks_can_be_ingested_again(made, tmp_path):
    first = made({"=a.vol": vol(scan())}, out="it's 100% $et")
    folder = export(first, masks=True, out=tmp_path / "export")
    table = pd.read_csv(folder / "boundaries/=a.csv")
    np.testing.assert_allclose(table["BM"], scan().boundaries[:, -1].ravel(), atol=1e-3)
    assert pd.read_csv(folder / "volumes.csv")["id"][0] == "'=a"
    recipe = f"""images = "bscans/*/*"
        masks = {{ layers = "masks/*/{{stem}}" }}
        [oct]
        by_folder = true
        boundaries = {list(scan().boundary_names)}
        regions = [1, 2, 3, 4, 5, 6, 7]"""
    write_files(tmp_path, {"recipe.toml": recipe})
    again = volumes_of(ingest(folder, dataset=tmp_path / "recipe.toml", out=tmp_path / "again"))
    np.testing.assert_array_equal(again["=a"].bscans, volumes_of(first)["=a"].bscans)
    np.testing.assert_array_equal(again["=a"].boundaries, scan().boundaries.round())


def test_a_set_opens_with_h5py_and_torch_and_is_refused_where_photographs_are_needed(
    made, tmp_path
):
    out = made({"a/x.vol": vol(scan()), "b/x.vol": vol(scan("line")), "c.tif": tiff(scan().bscans)})
    with h5py.File(out / "shards/00000.h5") as file:
        assert sorted(file) == ["a%2Fx", "b%2Fx", "c"]
        assert file["a%2Fx"].attrs["laterality"] == "right"
    item = open_set(out, "id=c")[0]
    np.testing.assert_allclose(item["bscans"], scan().bscans / 255, atol=1e-6)
    assert item["boundaries"].shape == (5, 0, 64) and np.isnan(item["axial_um"])
    with pytest.raises(UserError, match="holds OCT scans, and this needs fundus photographs"):
        degrade(data=out, out=tmp_path / "degraded")


def test_the_modality_follows_the_files_and_the_others_are_listed(made, tmp_path):
    write_eyes(tmp_path / "in", "fundus.png")
    files = {"a.vol": vol(scan()), "b.vol": b"not a scan" * 300, "c.fda": b"FOCT"}
    assert set(skipped_of(made(files))) == {"b.vol", "c.fda", "fundus.png"}
    assert "in colour" in skipped_of(made({}, "told", modality="oct"))["fundus.png"]
    assert "OCT file" in skipped_of(made({}, "photographs", modality="fundus", size=32))["a.vol"]
    with pytest.raises(UserError, match="keep their own size"):
        made({}, "sized", size=64)
    with pytest.raises(UserError, match="--axial-um"):
        made({}, "millimetres", axial_um=0.0039)


def test_a_header_that_claims_a_huge_volume_is_refused_unread(made):
    huge = bytearray(vol(scan()))
    huge[16:20] = (10**6).to_bytes(4, "little")
    assert "over the limit" in skipped_of(made({"a.vol": vol(scan()), "b.vol": huge}))["b.vol"]


def test_real_vol_files_agree_with_eyepy(real_scans, made, tmp_path):
    from eyepy.io import HeVolReader

    shutil.copytree(real_scans / "heidelberg_vol", tmp_path / "in")
    line, circle = volumes_of(made({}, dataset="heidelberg")).values()
    assert (line.pattern, circle.pattern, circle.laterality) == ("line", "circle", "right")
    assert circle.boundary_names == ("ILM", "NFL/GCL", "BM")
    theirs = HeVolReader(tmp_path / "in" / circle.row["source"]).parsed_file
    np.testing.assert_array_equal(
        circle.boundaries[0, [0, 2, 1]], theirs.bscans[0].layer_segmentations
    )
    np.testing.assert_allclose(
        intensities(circle.bscans[0]), theirs.bscans[0].data ** 0.25, atol=1e-4
    )
    assert circle.spacing == pytest.approx((3.872, 14.722, None), abs=1e-3)
    assert theirs.patient_id not in (circle.row["patient"], "")


@pytest.mark.parametrize(
    ("folder", "recipe", "count", "boundaries"),
    [
        ("duke_dme", "duke-dme", 7, 8),
        ("rathke_circular", "rathke-circular", 1, 9),
        ("nr206", "nr206", 4, 9),
        ("mgu_peripapillary/*/eval_*", "mgu", 6, 10),
    ],
)
def test_public_labels_lie_in_order_on_the_retina(
    real_scans, tmp_path, folder, recipe, count, boundaries
):
    out = ingest(sorted(real_scans.glob(folder)), dataset=recipe, out=tmp_path / "set")
    volumes = volumes_of(out).values()
    assert [len(volume.boundary_names) for volume in volumes] == [boundaries] * count
    for volume in volumes:
        assert np.nanmin(np.diff(volume.boundaries, axis=1)) >= 0
        columns = np.flatnonzero(np.isfinite(volume.boundaries[0, 0]))
        surface, bscan = volume.boundaries[0, 0, columns].astype(int), intensities(volume.bscans[0])
        assert bscan[surface + 2, columns].mean() > 1.2 * bscan[surface - 4, columns].mean()
