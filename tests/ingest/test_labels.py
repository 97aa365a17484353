import io
import math
import time
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import encoded, eye, json_of, skipped_of, table_of, write_eyes, write_files

from hpc_retina import UserError, ingest, open_set
from hpc_retina.config.profiles import Profile
from hpc_retina.ingest.matching import make_catalogue
from hpc_retina.ingest.recipes import Part
from hpc_retina.ingest.sources import Entry, Listing
from hpc_retina.store.tables import SPLITS, settle_split, split_of

NAMES = ["7_left.jpeg", "7_right.jpeg", "8_left.jpeg"]
CLEAN = "image,quality,dr_grade\n7_left,0,2\n7_right,2,0\n8_left,1,\n"
EXPECTED = {"7_left": [0, 2], "7_right": [2, 0], "8_left": [1, -1]}


@pytest.fixture
def labelled(tmp_path):
    def run(*tables, names=NAMES, suffix="csv", **options):
        files = {f"table{n}.{suffix}": table for n, table in enumerate(tables)}
        write_files(tmp_path, files)
        labels = [tmp_path / name for name in files]
        folder = write_eyes(tmp_path / "in", *names)
        return ingest(folder, labels=labels, size=16, out=tmp_path / "set", **options)

    return run


def grades(out):
    return {name: list(row) for name, row in table_of(out)[["quality", "dr_grade"]].iterrows()}


@pytest.mark.parametrize(
    "table",
    [
        CLEAN,
        ",image,quality,DR_grade\n0,7_left.jpeg,0,2\n1,7_right.jpeg,2,0\n2,8_left.jpeg,1,-1\n",
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper(),
        "Name:,Study 4\n" + CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-16", "utf-8-sig")),
        ("Qualité, Zürich\n" + CLEAN).encode("cp1252"),
        CLEAN.replace(",", " "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Image,,\nGraded in 2026, by two readers\n\n" + CLEAN.replace("\n", "\n,,\n") + "Total,3,2",
        CLEAN.replace("\n", ",,,\n") + CLEAN,
        'File name;Quality ;DR grade\n"7_left.png";Good;2,0\n7_right;REJECT;0.0\n8_left;usable;N/A',
        "path,quality,level\nC:\\eyes\\7_left.jpeg,0,moderate\n./7_right,2,No DR\n8_left,1",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_labels(table, labelled):
    assert grades(labelled(table)) == EXPECTED


def test_a_workbook_with_a_title_notes_and_merged_patients(labelled):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("grades")
    for row in (["Study 4"], [], ["Patient", "File", "Level"], [31, 7, 2.0], [None, 8, 0]):
        sheet.append(row)
    sheet.merge_cells("A4:A5")
    book.save(buffer := io.BytesIO())
    table = table_of(labelled(buffer.getvalue(), names=["007.png", "008.png"], suffix="xlsx"))
    assert table[["patient", "dr_grade"]].to_numpy().tolist() == [["31", 2], ["31", 0]]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("image,quality\n7_left,3\n", "row 2: quality is '3'"),
        ("image,level\n7_left,1.5\n", "dr_grade is 0 to 4"),
        ("image,quality\n7_left,0\n7_left.jpeg,2\n", "rows 2 and 3 both name"),
        ("image,quality,Quality\n7_left,0,1\n", "columns 2 and 3 could both be quality"),
        ("image,quality\n7_left,0,5\n", "more cells"),
        ("picture,quality\n7_left,0\n", "no header row"),
        ("image,quality\n9_left,0\n", "No row of table0.csv"),
        ('image,quality,site\n7_left,0,"a\n7_right,1,b\n', "never closed"),
        ('image,quality,site\n7_left,0,"a\n7_right,1,b', "never closed"),
        ("image,patient\n7_left,1.23457E+11\n", "an id in full"),
        ("image,quality\n7_left,0\n8_left,1\n", "holds only 0 and 1"),
        ("image,split\n7_left,train\n7_right,test\n", "Patient 7 would be in two splits"),
    ],
)
def test_a_table_that_is_ambiguous_or_wrong_is_refused_with_its_cause(table, cause, labelled):
    with pytest.raises(UserError, match=cause):
        labelled(table)


def test_a_row_that_fits_two_files_is_an_error_unless_it_gives_the_folder(labelled):
    names = ["a/1.png", "b/1.png", "b/2.png"]
    with pytest.raises(UserError, match=r"1 could be a/1\.png or b/1\.png"):
        labelled("image,level\n1,0\n", names=names)
    table = table_of(labelled("image,level\na/1.png,3\nb/1,4\na/2,1\n", names=names))
    assert table["dr_grade"].to_dict() == {"a/1": 3, "b/1": 4, "2": -1}


def test_strays_on_either_side_and_disagreements_are_reported(labelled, capsys):
    out = labelled("image,level\n7_left,1\n7_right,2\n9_left,0\n", "image,level\n7_left,3\n")
    assert table_of(out)["dr_grade"].to_dict() == {"7_left": -1, "7_right": 2, "8_left": -1}
    assert dict(pd.read_csv(out / "label_problems.csv")[["problem", "file"]].to_numpy()) == {
        "tables disagree": "7_left.jpeg",
        "image without a row": "8_left.jpeg",
        "row without an image": "9_left",
    }
    assert "because the tables disagree: 1 (first: 7_left.jpeg)" in capsys.readouterr().out


def test_further_labels_are_kept_and_personal_columns_are_not(labelled):
    out = labelled(
        "image;Glaucoma;IOP;Camera;Name;Geboren;Fall\n"
        "7_left;1;14,5;Canon;Zzyzx;12.07.1947;4511991\n7_right;0;;canon;Zzyzx;12.07.1947;4511991\n"
    )
    table = table_of(out)
    assert list(table["glaucoma"]) == [1, 0, -1]
    assert list(table["camera"]) == ["canon", "canon", ""]
    assert list(table["iop"]) == pytest.approx([14.5, math.nan, math.nan], nan_ok=True)
    written = b"".join(file.read_bytes() for file in out.rglob("*.*")).lower()
    assert not any(secret in written for secret in (b"zzyzx", b"07.1947", b"4511991"))


def test_columns_maps_headings_and_a_missing_one_is_an_error(labelled):
    table = "Aufnahme,Fall,Stufe,quality\na,P1,2,93\nb,p1,0,55\n"
    columns = ["file=Aufnahme", "dr_grade=Stufe", "score=quality"]
    with pytest.raises(UserError, match="No label table has a column Fal"):
        labelled(table, names=["a.png", "b.png"], columns=[*columns, "patient=Fal"])
    found = table_of(labelled(table, names=["a.png", "b.png"], columns=[*columns, "patient=Fall"]))
    assert found[["patient", "dr_grade", "score", "quality"]].to_numpy().tolist() == [
        ["P1", 2, 93, -1],
        ["P1", 0, 55, -1],
    ]


@pytest.mark.parametrize(
    ("name", "pattern", "patient", "laterality"),
    [
        ("17_LEFT.png", None, "17", "left"),
        ("site_a_17_right (2).png", None, "site_a_17", "right"),
        ("x/P9-OD-v2.png", r"^(?P<patient>[^-]+)-(?P<eye>O[DS])", "P9", "right"),
        ("P9-OS.png", r"^([^-]+)-(?P<eye>O[DS])", "P9", "left"),
        ("x/P9/visit2.png", r"([^/]+)/[^/]+$", "P9", ""),
    ],
)
def test_names_give_the_patient_and_the_eye(name, pattern, patient, laterality, labelled):
    (row,) = table_of(labelled(names=[name], pattern=pattern)).itertuples()
    assert (row.patient, row.laterality, row.patient_known) == (patient, laterality, True)


def test_an_unknown_patient_is_said(labelled, capsys):
    assert not table_of(labelled(names=["a.png"]))["patient_known"].any()
    assert "The patient is unknown for 1" in capsys.readouterr().out


def test_splits_can_be_set_by_hand(labelled):
    out = labelled("image,split\n7_left,Validation\n8_left,train\n")
    assert list(table_of(out)["split"]) == ["val", "val", "train"]


def test_no_patient_spans_two_splits(data):
    assert (table_of(data).groupby("patient")["split"].nunique() == 1).all()


def test_the_hash_is_fixed_and_gives_70_15_15():
    splits = [split_of(str(patient)) for patient in range(20_000)]
    assert [splits.count(name) / 200 for name in SPLITS] == pytest.approx([70, 15, 15], abs=1)
    assert " ".join(splits[:8]) == "train train val train train test test train"


@given(st.text())
def test_val_is_hashed_out_of_an_official_train_and_never_out_of_test(patient):
    assert settle_split(patient, "test", val_is_given=False) == "test"
    expected = "val" if split_of(patient) == "val" else "train"
    assert settle_split(patient, "train", val_is_given=False) == expected


def test_duplicates_are_reported_with_their_labels(tmp_path):
    files = {"a.png": encoded(eye(1, 192)), "b.jpg": encoded(eye(1, 192), "JPEG")}
    files |= {"c.png": encoded(eye(2, 192)), "l.csv": "image,level\na,1\nb,2\nc,1"}
    folder = write_files(tmp_path / "in", files)
    out = ingest(folder, labels=folder / "l.csv", size=64, out=tmp_path / "set")
    (pair,) = pd.read_csv(out / "duplicates.csv").itertuples()
    assert (pair.id, pair.duplicate_of, pair.labels_differ) == ("b", "a", True)


def test_a_recipe_of_a_few_lines_adds_labels_splits_and_masks(tmp_path):
    mask = Image.new("1", eye().size)
    mask.paste(1, (64, 0, 128, 104))
    folder = write_eyes(tmp_path / "in", "fit/1.png", "held/1.png", "held/2.png", "odd/3.png")
    recipe = """
        masks = { vessels = "drawn/{stem}_v" }
        [[part]]
        images = "fit/*"
        labels = "fit.csv"
        split = "train"
        [[part]]
        Images = "HELD/"
        labels = "held.csv"
        split = "Test"
    """
    tables = {"fit.csv": "image,level\n1,3", "held.csv": "image,level\n1,4\n2,0"}
    write_files(folder, {**tables, "mine.toml": recipe, "held/drawn/2_v.gif": encoded(mask, "GIF")})
    out = ingest(folder, dataset=folder / "mine.toml", size=32, out=tmp_path / "set")
    table = table_of(out)
    assert table["dr_grade"].to_dict() == {"fit/1": 3, "held/1": 4, "2": 0}
    assert list(table["split"] == "test") == [False, True, True]
    assert list(table["has_vessels"]) == [False, False, True]
    item = open_set(out)[2]
    assert (item["annotations"]["vessels"][:, 17:] == item["mask"][:, 17:]).all()
    assert not item["annotations"]["vessels"][:, :15].any()
    assert list(skipped_of(out)) == ["odd/3.png"]


def test_the_eyeq_recipe_takes_listed_photographs_with_their_official_split(tmp_path):
    folder = write_eyes(tmp_path / "in", *NAMES)
    with pytest.raises(UserError, match="Label_EyeQ_train"):
        ingest(folder, dataset="eyeq", out=tmp_path / "set")
    header = ",image,quality,DR_grade\n0,"
    tables = {"Label_EyeQ_train.csv": "7_left.jpeg,0,0", "Label_EyeQ_test.csv": "8_left.jpeg,2,1"}
    write_files(tmp_path, {name: header + row for name, row in tables.items()})
    labels = [tmp_path / name for name in tables]
    out = ingest(folder, dataset="EyeQ", labels=labels, size=16, out=tmp_path / "set")
    assert grades(out) == {"7_left": [0, 0], "8_left": [2, 1]}
    assert json_of(out / "set.json")["splits"]["test"] == 1
    assert list(skipped_of(out)) == ["7_right.jpeg"]


@pytest.mark.parametrize("root", ["", "D:\\study\\"])
def test_the_row_of_an_absent_folder_lands_on_no_other_patient(root, labelled):
    rows = ["p1/v1/left.png,1", "p2/v1/left.png,2", "p3/v1/left.png,3", "p3/v2/left.png,4"]
    table = "path,level\n" + "".join(f"{root}{row}\n" for row in rows)
    out = labelled(table, names=["p1/v1/left.png", "p2/v1/left.png", "p2/v2/left.png"])
    assert list(table_of(out)["dr_grade"]) == [1, 2, -1]


def test_the_column_that_tells_files_apart_is_the_one_joined(labelled):
    table = "file,path,level\nleft.png,a/left.png,1\nleft.png,b/left.png,2\n"
    out = labelled(table, names=["a/left.png", "b/left.png"])
    assert list(table_of(out)["dr_grade"]) == [1, 2]


@pytest.mark.parametrize("column", ["dr_grade=Adjudicatd", "file=Foto"])
def test_a_mistyped_heading_is_not_replaced_by_a_usual_one(column, labelled):
    with pytest.raises(UserError, match="No label table has a column"):
        labelled("image,level,Adjudicated\n7_left,1,2\n", columns=column)


def test_an_eye_without_a_row_follows_the_patient_of_the_other(labelled, capsys):
    assert list(table_of(labelled("image,patient\n7_left,P31\n"))["patient"]) == ["P31", "P31", "8"]
    assert "Patients read from file names: 2 (7_right.jpeg" in capsys.readouterr().out


def test_a_list_of_people_beside_the_labels_stays_out_of_the_set(labelled):
    out = labelled(CLEAN, "Name,Town\nZzyzx,Bath\n")
    assert not any(b"Zzyzx" in file.read_bytes() for file in out.rglob("*.*"))


def test_a_damaged_workbook_is_named(labelled):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as packed:
        packed.writestr("[Content_Types].xml", "<Types/>")
    with pytest.raises(UserError, match="cannot be opened as a workbook"):
        labelled(buffer.getvalue(), suffix="xlsx")


def listed(*names):
    entries = [Entry(name, 1, 0, "/data/test/study", (Path(name),)) for name in names]
    return Listing([Path("study")], entries)


def test_a_photograph_without_a_mask_borrows_none():
    listing = listed("a/left.png", "a/left_v.png", "b/left.png")
    items = make_catalogue(listing, [], [Part(masks={"v": "{stem}_v", "w": "{stem}_w"})])
    assert [list(item.masks) for item in items.items] == [["v"], []]
    assert "No file fits the recipe's masks: w." in items.notes
    listing = listed("a/left.png", "b/left.png", "drawn/a/left.png")
    with pytest.raises(UserError, match=r"could belong to a/left\.png or b/left\.png"):
        make_catalogue(listing, [], [Part(masks={"v": "drawn/*/{stem}"})])


def test_masks_of_two_kinds_may_have_their_photograph_s_name():
    part = Part(masks={"v": "v/{stem}", "d": "d/{stem}"})
    (item,) = make_catalogue(listed("eyes/1.jpg", "m/v/1.png", "m/d/1.png"), [], [part]).items
    assert [mask.name for mask in item.masks.values()] == ["m/v/1.png", "m/d/1.png"]


def test_a_folder_above_the_source_decides_no_split():
    parts = [Part(images=f"{split}/**", split=split) for split in ("test", "train")]
    items = make_catalogue(listed("test/a/1.png", "train/b/2.png"), [], parts).items
    assert [item.labels["split"] for item in items] == ["test", "train"]


def test_a_pattern_that_would_lose_the_recipe_s_masks_is_refused(labelled):
    with pytest.raises(UserError, match=r"--pattern: masks\.vessels"):
        labelled(dataset="drive", pattern="^(.)")


def test_folders_that_all_hold_the_same_names_join_in_linear_time(tmp_path):
    folders = [f"p{n}/visit" for n in range(5000)]
    rows = "".join(f'left.jpg,{folder}/left.jpg,1,"a,\nb\nc"\n' for folder in folders)
    table = write_files(tmp_path, {"l.csv": f"file,path,level,notes\n{rows}"}) / "l.csv"
    listing = listed(*(f"{f}/{name}" for f in folders for name in ("left.jpg", "left_v.png")))
    given = [Entry(table.name, table.stat().st_size, 0, "", (table,))]
    start = time.process_time()
    items = make_catalogue(listing, given, [Part(masks={"v": "{stem}_v"})]).items
    assert time.process_time() - start < 15
    assert [(item.labels["dr_grade"], len(item.masks)) for item in items] == [(1, 1)] * 5000


def test_a_profile_takes_a_numbered_account_and_names_a_misplaced_key():
    assert Profile.check({"account": 4711}).account == "4711"
    with pytest.raises(UserError, match=r"memory, above the line \[sbatch\]"):
        Profile.check({"sbatch": {"memory": "32G"}})


def test_pasted_spaces_wide_digits_and_failed_formulas_lose_no_label(labelled):
    table = "image,eye,iop\na\u00a01,\uff2c,\uff11\uff14.5\nb,R,#DIV/0!\n"
    found = table_of(labelled(table, names=["a 1.png", "b.png"]))
    assert list(found["laterality"]) == ["left", "right"]
    assert list(found["iop"]) == pytest.approx([14.5, math.nan], nan_ok=True)
