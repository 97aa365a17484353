import gzip
import struct
import sys
import tarfile
from dataclasses import replace
from itertools import permutations

import h5py
import numpy as np
import pytest
from PIL import Image
from scanners import (
    HOSPITAL_ID,
    SCANNED,
    dicom,
    e2e,
    heyex_xml,
    nifti,
    scan,
    topcon,
    vol,
    volumes_of,
)
from support import encoded, skipped_of, write_eyes, write_files

from hpc_retina import UserError, export, ingest
from hpc_retina.ingest.oct.e2e import read_e2e
from hpc_retina.ingest.oct.frames import ScanFile
from hpc_retina.ingest.oct.heidelberg import read_vol
from hpc_retina.ingest.oct.medical_images import read_nifti
from hpc_retina.ingest.oct.topcon import read_topcon
from hpc_retina.ingest.oct.zeiss import read_cirrus
from hpc_retina.store.bscans import layer_mask


def read(reader, data, name="scan"):
    (reading,) = reader(ScanFile(name, bytes(data)))
    return reading


def in_folder(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


@pytest.mark.parametrize("packed", [False, True])
def test_a_heyex_xml_export_is_a_scan_and_never_photographs(made, tmp_path, packed):
    truths = {"raster": scan(laterality="left"), "circle": scan("circle")}
    files = {"notes.xml": b"<notes/>"}
    for name, truth in truths.items():
        files |= in_folder(name, heyex_xml(truth, name=name))
    broken = heyex_xml(scan(), name="broken")
    missing = list(broken)[2]
    files |= in_folder("broken", {name: broken[name] for name in broken if name != missing})
    if packed:
        with tarfile.open(write_files(tmp_path, {"in/all.tar": b""}) / "in/all.tar", "w") as tar:
            tar.add(write_files(tmp_path / "loose", files), ".")
    out = made({} if packed else files)
    stored = volumes_of(out)
    assert set(stored) == set(truths)
    for name, truth in truths.items():
        volume = stored[name]
        np.testing.assert_array_equal(volume.bscans, truth.bscans)
        np.testing.assert_allclose(volume.boundaries, truth.boundaries, atol=1e-4)
        np.testing.assert_allclose(volume.positions, truth.positions + 4500, atol=3)
        assert (volume.pattern, volume.laterality) == (truth.pattern, truth.laterality)
        assert volume.spacing == pytest.approx(truth.spacing, abs=0.1)
    reasons = skipped_of(out)
    assert any(missing in reason for reason in reasons.values())
    assert all("broken" in name for name in reasons)


def test_a_heyex_xml_file_given_alone_brings_its_pictures(made, tmp_path):
    write_files(tmp_path / "export", heyex_xml(scan()))
    out = ingest(tmp_path / "export/export.xml", out=tmp_path / "set")
    np.testing.assert_array_equal(volumes_of(out)["export"].bscans, scan().bscans)


def test_a_heyex_export_among_photographs_is_set_aside_whole(made, tmp_path):
    write_eyes(tmp_path / "in", "a.png")
    out = made(heyex_xml(scan()), modality="fundus", size=32)
    assert list(skipped_of(out)) == ["export.xml"]


def test_a_real_heyex_xml_file_gives_its_raster(real_data, made):
    """Its publisher removed the links to the pictures, so they are put back."""
    first, *rest = (
        (real_data.parent / "oct/bonn_drusen/OCT-Info.xml").read_text().split("<ImageData>")
    )
    text = first + "".join(f"<ImageData><ExamURL>b.png</ExamURL>{part}" for part in rest)
    files = {"a.xml": text, "b.png": encoded(Image.new("L", (512, 496)))}
    volume = volumes_of(made(files, scan_order="inferior-first"))["a"]
    assert (volume.pattern, volume.shape) == ("volume", (145, 496, 512))
    assert volume.spacing == pytest.approx((3.872, 11.182, 119.3 / 4), rel=1e-3)


@pytest.mark.parametrize("suffix", ["fda", "fds"])
def test_a_topcon_file_keeps_its_pixels_spacing_eye_and_lines(made, suffix):
    truth = scan(laterality="left")
    files = {f"a.{suffix}": topcon(truth, suffix), f"star.{suffix}": topcon(truth, suffix, mode=3)}
    volume, star = volumes_of(made(files)).values()
    np.testing.assert_array_equal(volume.bscans // (257 if suffix == "fds" else 1), truth.bscans)
    assert volume.spacing == pytest.approx(truth.spacing)
    assert (volume.pattern, volume.laterality, volume.order) == ("volume", "left", "")
    assert (star.pattern, star.spacing.between_scans_um) == ("radial", None)
    assert volume.row["patient_known"] and HOSPITAL_ID not in volume.row["patient"]
    if suffix == "fda":
        np.testing.assert_array_equal(volume.boundaries, truth.boundaries[:, ::7].round())


@pytest.mark.parametrize("suffix", ["fda", "fds"])
def test_topcon_files_are_read_as_oct_converter_reads_them(tmp_path, monkeypatch, suffix):
    readers = pytest.importorskip("oct_converter.readers")
    monkeypatch.setattr(np, "fromstring", np.frombuffer)  # which it still calls on bytes
    data = topcon(scan(laterality="left"), suffix)
    path = write_files(tmp_path, {"scan": data}) / "scan"
    theirs = getattr(readers, suffix.upper())(path).read_oct_volume()
    ours = read(read_topcon, data)
    np.testing.assert_array_equal(ours.volume.bscans, theirs.volume)
    lateral, between, axial = 1000 * np.array(theirs.pixel_spacing)
    assert ours.volume.spacing == pytest.approx((axial, lateral, between))
    assert (ours.header_patient, ours.scan_date) == (
        theirs.patient_id,
        theirs.acquisition_date.date(),
    )
    assert (ours.volume.laterality, theirs.laterality) == ("left", "L")
    for k, name in enumerate(ours.volume.boundary_names):
        np.testing.assert_array_equal(ours.volume.boundaries[:, k], theirs.contours[name])


@pytest.mark.parametrize("prefix", [b"", b"E2EMultipleVolumeFile".ljust(64, b"\0")])
def test_e2e_files_are_read_as_oct_converter_reads_them(tmp_path, prefix):
    readers = pytest.importorskip("oct_converter.readers")
    data = prefix + e2e((HOSPITAL_ID, scan()))
    reader = readers.E2E(write_files(tmp_path, {"scan": data}) / "scan")
    reader.read_all_metadata = dict  # the phantom's records for the eye are too short for it
    (theirs,) = reader.read_oct_volume(legacy_intensity_transform=True)
    ours = read(read_e2e, data)
    linear = np.array(theirs.volume) ** 2.4
    # It reads a pixel's mantissa with its bits reversed, so only the exponents can agree.
    ratio = (ours.volume.bscans / 65535) ** 4 / linear
    assert np.abs(np.log2(ratio[scan().bscans > 10])).max() < 1.01
    assert ours.volume.spacing.axial_um == pytest.approx(1000 * theirs.pixel_spacing[1])
    assert ours.scan_date == SCANNED == theirs.acquisition_date.date()


def test_an_aborted_series_is_listed_and_the_others_keep_their_numbers(made):
    files = {
        "a.e2e": e2e(("A", scan()), ("A", scan(), {"aborted_after": 2}), ("A", scan(seed=1))),
        "b.e2e": e2e(("B", scan(), {"aborted_after": 3})),
    }
    out = made(files)
    assert list(volumes_of(out)) == ["a#1", "a#3"]
    assert skipped_of(out) == {
        "a.e2e": "scan #2 is left out: the series was aborted after 2 of its 5 B-scans",
        "b.e2e": "the series was aborted after 3 of its 5 B-scans",
    }


def test_a_b_scan_s_own_header_size_goes_before_the_file_s():
    data = bytearray(vol(scan()))
    struct.pack_into("<I", data, 100, 61440)
    np.testing.assert_array_equal(read(read_vol, data).volume.boundaries, scan().boundaries)


def test_a_dense_raster_whose_places_are_rounded_to_whole_pixels_is_a_raster(made):
    def rounded(header):
        for frame in header.PerFrameFunctionalGroupsSequence:
            place = frame.OphthalmicFrameLocationSequence[0]
            place.ReferenceCoordinates = [float(round(x / 4)) for x in place.ReferenceCoordinates]

    truth = scan(scans=120, columns=32)
    volume = volumes_of(made({"a.dcm": dicom(truth, change=rounded)}))["a"]
    assert volume.pattern == "volume"
    assert volume.spacing == pytest.approx(truth.spacing, rel=0.01)


def test_a_cirrus_cube_is_turned_upright_and_described_by_its_name():
    cube = np.zeros((200, 1024, 200), np.uint8)
    cube[3, -1, -2] = 9
    name = "P12_a_Optic Disc Cube 200x200_6-25-2019_10-51-44_OS_sn75_cube_z.img"
    volume, patient, day, *_ = read(read_cirrus, cube, name)
    assert np.argwhere(volume.bscans[:5]).tolist() == [[3, 0, 1]]
    assert (volume.laterality, patient, str(day)) == ("left", "P12_a", "2019-06-25")
    assert volume.spacing == pytest.approx((1.953, 30.15, 30.15), rel=1e-3)


def test_files_that_only_look_like_scans_are_listed(made):
    labels = layer_mask(scan().boundaries[0], 160)[..., None]
    files = {
        "a.vol": vol(scan()),
        "cube_z.img": bytes(20480),
        "cube_raw.img": bytes(20480),
        "pixels.raw": bytes(99),
        "labels.nii": nifti(labels),
        "series.nii": nifti(np.zeros((20, 20, 20, 2), np.uint8)),
        "alone.mhd": "NDims = 3\nElementDataFile = gone.raw\n",
    }
    expected = (
        "size of a Cirrus",
        "cube_z",
        "no .mhd header",
        "label",
        "not one volume",
        "no file",
    )
    reasons = skipped_of(made(files))
    for name, words in zip(list(files)[1:], expected, strict=True):
        assert words in reasons[name]


@pytest.mark.parametrize("axes", list(permutations(range(3))))
@pytest.mark.parametrize("unit_um", [1000, 1, None])
def test_a_nifti_volume_is_read_in_any_order_of_its_axes(axes, unit_um):
    axial, lateral, between = scan().spacing
    sizes = np.array([between, axial, lateral])[list(axes)] / unit_um if unit_um else (1, 1, 1)
    data = nifti(scan().bscans.transpose(axes), sizes, "micron" if unit_um == 1 else "mm")
    volume = read(read_nifti, gzip.compress(data), "a.nii.gz").volume
    np.testing.assert_array_equal(volume.bscans, scan().bscans)
    assert volume.spacing == pytest.approx(scan().spacing if unit_um else (None,) * 3)
    assert volume.pattern == ("volume" if unit_um else "line")


@pytest.mark.parametrize(
    ("name", "compressed"), [("a.mha", True), ("a.mhd", False), ("a.mhd", True)]
)
def test_a_metaimage_keeps_its_pixels_and_spacing(made, tmp_path, name, compressed):
    itk = pytest.importorskip("SimpleITK")
    axial, lateral, between = np.divide(scan().spacing, 1000)
    image = itk.GetImageFromArray(scan().bscans)
    image.SetSpacing((lateral, axial, between))
    (tmp_path / "in").mkdir()
    itk.WriteImage(image, tmp_path / "in" / name, compressed)
    out = made({})
    np.testing.assert_array_equal(volumes_of(out)["a"].bscans, scan().bscans)
    assert volumes_of(out)["a"].spacing == pytest.approx(scan().spacing) and not skipped_of(out)


def test_a_missing_extra_is_named_with_its_install_line(made, monkeypatch):
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(UserError, match=r"pip install 'hpc-retina\[metaimage\]'"):
        made({"a.mha": b"NDims = 3"})


def test_a_matlab_7_3_file_is_read_like_an_older_one(made, tmp_path):
    path = write_files(tmp_path / "in", {"Subject_01.mat": b""}) / "Subject_01.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        file["images"] = scan().bscans.transpose(0, 2, 1).astype(float)
        file["manualLayers1"] = scan().boundaries.transpose(0, 2, 1) + 1
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    volume = volumes_of(made({}, dataset="duke-dme"))["Subject_01"]
    np.testing.assert_array_equal(volume.bscans, scan().bscans)
    np.testing.assert_allclose(volume.boundaries, scan().boundaries, atol=1e-4)


def test_a_nifti_export_opens_in_itk_and_can_be_ingested_again(made, tmp_path):
    first = made({"a.vol": vol(scan())})
    folder = export(first, nifti=True, out=tmp_path / "export")
    recipe = f"""images = "volumes/*"
        masks = {{ layers = "labels/{{stem}}" }}
        [oct]
        boundaries = {list(scan().boundary_names)}
        regions = [1, 2, 3, 4, 5, 6, 7]"""
    write_files(tmp_path, {"recipe.toml": recipe})
    again = volumes_of(ingest(folder, dataset=tmp_path / "recipe.toml", out=tmp_path / "again"))[
        "a"
    ]
    np.testing.assert_array_equal(again.bscans, volumes_of(first)["a"].bscans)
    np.testing.assert_array_equal(again.boundaries, scan().boundaries.round())
    assert again.spacing == pytest.approx(scan().spacing)
    itk = pytest.importorskip("SimpleITK")
    image = itk.ReadImage(folder / "volumes/a.nii.gz")
    np.testing.assert_array_equal(itk.GetArrayFromImage(image), again.bscans)
    assert image.GetDirection() == (1, 0, 0, 0, 1, 0, 0, 0, 1)


def test_e2e_files_of_two_densities_are_scaled_by_their_angles_or_refused(made):
    truths = {"coarse": scan(), "fine": scan(columns=128)}
    files = {f"{name}.e2e": e2e((name, truth)) for name, truth in truths.items()}
    with pytest.raises(UserError, match=r"does not fit fine\.e2e(.|\n)*--um-per-degree"):
        made(files, "refused", lateral_um=scan().spacing.lateral_um)
    for name, volume in volumes_of(made(files, um_per_degree=290)).items():
        assert volume.spacing == pytest.approx(truths[name].spacing, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("axial_um", 2),
        ("between_scans_um", 100),
        ("um_per_degree", 290),
        ("scan_pattern", "circle"),
        ("scan_order", "superior-first"),
        ("scan_order", "TSNIT"),
        ("by_folder", True),
    ],
)
def test_a_flag_that_holds_for_no_scan_is_an_error(made, name, value):
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')}"):
        made({"a.vol": vol(scan())}, **{name: value})


def test_a_flag_is_judged_over_all_shards_and_a_refusal_of_one_shard_leaves_out_free(made):
    files = {"a.vol": vol(scan("line")), "b.vol": vol(scan("circle"))}
    made(files, "circle", scan_order="TSNIT", shard_size=1)
    with pytest.raises(UserError, match="choose a new --out"):
        made(files, "several", axial_um=2, shard_size=1)
    with pytest.raises(UserError, match="holds for none"):
        made(files, axial_um=2)
    assert len(volumes_of(made(files))) == 2


def test_a_flag_may_repeat_the_header_or_hold_for_only_some_scans(made, capsys):
    finer = replace(scan(), spacing=scan().spacing._replace(axial_um=2))
    made({"a.vol": vol(scan()), "b.vol": vol(finer)}, axial_um=3.87, scan_order="inferior-first")
    printed = capsys.readouterr().out
    assert (
        "--axial-um 3.87 holds for 1 of the 2 volumes" in printed and "--scan-order" not in printed
    )
