import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import table_of, write_eyes

from hpc_retina import UserError, ingest
from hpc_retina.store.patient_ids import patient_key

FOLDERS = ["train/mild/a.png", "Train/No_DR/b.png", "valid/severe/c.png", "test/mild/d.png"]


@pytest.mark.parametrize(
    ("left", "right", "patient"),
    [
        ("Image_01L", "Image_01R", "Image_01"),
        ("RET002OS", "RET002OD", "RET002"),
        ("9000001_21015_0_0", "9000001_21016_1_0", "9000001"),
        ("265_l1", "265_r2", "265"),
        ("17 Left eye", "17.right", "17"),
        ("smith-LE", "smith-RE (2)", "smith"),
        ("P9_OS_20240101", "P9_OD_20240303", "P9"),
        ("OS_17", "OD_17", "17"),
        ("img_left_017", "img_right_017", "017"),
        ("P17/visit1/left", "P17/visit2/OD_2", "P17"),
        ("P17/OS/scan1", "P17/OD/scan2", "P17"),
        ("Ada/visit1_left", "Ada/images/20240301_right", "Ada"),
        ("3/left", "3/right", "3"),
        ("left/17", "right/17", "17"),
    ],
)
def test_the_usual_names_keep_both_eyes_together(left, right, patient, catalogued):
    catalogue = catalogued([f"{left}.png", f"{right}.png"])
    labels = {item.entry.name[:-4]: item.labels for item in catalogue.items}
    assert labels[left] == {"patient": patient, "laterality": "left"}
    assert labels[right] == {"patient": patient, "laterality": "right"}
    assert f"is of patient {patient}, " in " ".join(catalogue.notes)


@pytest.mark.parametrize(
    "name", ["01_dr", "normal", "IDRiD_001", "000c1434d8d7", "colour_1", "a12r45"]
)
def test_other_names_give_no_patient_and_no_eye(name, catalogued):
    assert catalogued([f"{name}.png"]).items[0].labels == {}


def test_a_header_comes_before_a_doubtful_name(catalogued):
    (item,) = catalogued(["IM0001_L.dcm"]).items
    assert (item.labels, item.fallback) == ({}, ("IM0001", "left"))


@given(st.integers(0, 10**9), st.integers(0, 4), st.sampled_from(["", "P", "site-a_"]))
def test_leading_zeros_never_make_another_patient(number, zeros, prefix):
    assert patient_key(f"{prefix}{'0' * zeros}{number}") == patient_key(f"{prefix.upper()}{number}")
    assert patient_key(f"{prefix}{number}") != patient_key(f"{prefix}{number + 1}")


def test_padded_and_bare_ids_are_one_patient_in_names_and_tables(column):
    names = ["0017_left.png", "17_right.png", "a.png", "b.png"]
    table = "image,patient\na,17.0\nb,1-7\n"
    assert column("patient", names, table) == ["0017", "0017", "0017", "1-7"]


def test_an_appended_spelling_joins_the_patient_that_the_set_has(tmp_path):
    folder = write_eyes(tmp_path / "in", "17_left.png")
    ingest(folder, size=16, out=tmp_path / "set")
    out = ingest(write_eyes(folder, "17_left.png", "0017_right.png"), size=16, out=tmp_path / "set")
    assert list(table_of(out)["patient"]) == ["17", "17"]


def test_folders_give_the_split_and_named_groups_give_columns(column):
    assert column("split", FOLDERS) == ["train", "train", "val", "test"]
    assert column("split", FOLDERS, "image,split\na,val") == ["val", "train", "val", "test"]
    assert column("split", FOLDERS, split_by_folder=False) == [None] * 4
    pattern = r"(?P<dr_grade>[^/]+)/(?P<shot>[^/]+)$"
    assert column("dr_grade", FOLDERS, pattern=pattern) == [1, 0, 3, 1]
    assert column("shot", FOLDERS, pattern=pattern) == ["a", "b", "c", "d"]


def test_a_lone_train_folder_is_split_by_hash_and_a_test_folder_can_follow(tmp_path):
    names = [f"train/{number}_left.png" for number in range(8)]
    before = table_of(ingest(write_eyes(tmp_path / "in", *names), size=16, out=tmp_path / "set"))
    assert set(before["split"]) == {"train", "val", "test"}
    folder = write_eyes(tmp_path / "in", *names, "Testing Set/x.png")
    after = table_of(ingest(folder, size=16, out=tmp_path / "set"))
    assert list(after["split"]) == [*before["split"], "test"]


def test_a_patient_in_train_and_test_folders_is_never_trained_on(catalogued):
    catalogue = catalogued(["test/1_left.png", "train/1_right.png", "train/2_left.png"])
    assert [item.labels["split"] for item in catalogue.items] == ["test", "test", "train"]
    assert [problem[1] for problem in catalogue.problems] == ["train/1_right.png"]


def test_a_pattern_for_labels_leaves_the_patient_to_the_usual_names(column):
    names = ["healthy/7_left.png", "pdr/7_right.png"]
    pattern = r"(?P<dr_grade>[^/]+)/[^/]+$"
    with pytest.raises(UserError, match="--recode 'dr_grade:healthy="):
        column("patient", names, pattern=pattern)
    options = {"pattern": pattern, "recode": "dr_grade:Healthy=0"}
    assert column("patient", names, **options) == ["7", "7"]
    assert column("dr_grade", names, **options) == [0, 4]
