import io
import tracemalloc
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import table_of, write_eyes, write_files

from hpc_retina import UserError, ingest
from hpc_retina.ingest.headings import header_score
from hpc_retina.ingest.sheets import read_sheets

ABC = ["a.png", "b.png", "c.png"]
EYES = ["1_left.png", "1_right.png", "2_left.png", "2_right.png"]


def test_a_quality_of_0_and_1_is_refused_until_its_meaning_is_given(column):
    table = "image,quality\na,1\nb,1\nc,0\n"
    with pytest.raises(UserError, match="--recode quality:1=good,0=reject"):
        column("quality", ABC, table)
    with pytest.raises(UserError, match="also has the quality code 1"):
        column("quality", ABC, table, recode="quality:0=reject")
    assert column("quality", ABC, table, recode="quality:1=good,0=reject") == [0, 0, 2]


def test_the_summary_shows_how_codes_were_read_and_which_columns_were_found(catalogued):
    table = "file_name,overall,diagnosis\na,2,1\nb,2,4\nc,0,0\n"
    notes = " ".join(catalogued(ABC, table, columns="quality=overall").notes)
    assert "0 as good, 2 as reject. If that is wrong, pass --recode" in notes
    assert "found: quality (column overall)" in notes
    assert "not in the tables: patient, dr_grade, laterality, split" in notes
    assert "--columns dr_grade=HEADING" in notes
    assert "Further columns kept: diagnosis" in notes


@pytest.mark.parametrize(
    "recode",
    [
        ["dr_grade:5=unknown", "DR grade: Not gradable = NA"],
        "dr_grade:5.0=unknown,not*=",
        {"dr_grade": {5: None, "NOT GRADABLE": "unknown"}},
    ],
)
def test_codes_can_be_made_unknown(recode, column):
    table = "image,level\na,2\nb,5\nc,Not gradable\n"
    assert column("dr_grade", ABC, table, recode=recode) == [2, None, None]


@pytest.mark.parametrize(
    ("recode", "cause"),
    [
        ("5=unknown", "COLUMN:CODE=MEANING"),
        ("dr_grad:5=unknown", "Did you mean dr_grade"),
        ("dr_grade:5=1,5=2", "two meanings"),
        ("dr_grade:5=awful", "awful"),
    ],
)
def test_a_mistyped_recode_is_refused(recode, cause, catalogued):
    with pytest.raises(UserError, match=cause):
        catalogued(ABC, "image,level\na,2\n", recode=recode)


@pytest.mark.parametrize("separator", [" ", "   ", "\t", ",", "; "])
def test_a_list_without_a_header_is_read_by_column_number(separator, column):
    table = "a.png 0\nb.png 4\n\nc.png 2\n".replace(" ", separator)
    with pytest.raises(UserError, match="--columns file=1 dr_grade=2"):
        column("dr_grade", ABC, table)
    assert column("dr_grade", ABC, table, columns=["file=1", "dr_grade=2"]) == [0, 4, 2]


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        (
            "image,left_level,right_level\n1_left,3,\n1_right,,4\n2_left,0,\n2_right,,1",
            ["dr_grade=left_level", "dr_grade=right_level"],
        ),
        (
            "image,DR OD,DR OS\n1_left,4,3\n1_right,4,3\n2_left,1,0\n2_right,1,0",
            ["dr_grade=DR OS", "dr_grade=DR OD"],
        ),
        (
            "A,B,x,y\n1_left,1_right,3,4\n2_left,2_right,0,1",
            ["file=A", "file=B", "dr_grade=x", "dr_grade=y"],
        ),
        (
            "ID,Left-Fundus,Right-Fundus,Right level,Left level\n"
            "1,1_left,1_right,4,3\n2,2_left,2_right,1,0",
            [],
        ),
    ],
)
def test_a_column_for_each_eye_labels_both(table, columns, column):
    assert column("dr_grade", EYES, table, columns=columns) == [3, 4, 0, 1]


def test_the_files_of_one_row_are_one_patient_with_its_labels(catalogued):
    items = catalogued([*ABC, "d.png"], "left;right;cataract\nb.png;a.png;1\nc.png;d.png;0").items
    assert [list(item.labels.values()) for item in items] == [
        ["right", 1, "b"],
        ["left", 1, "b"],
        ["left", 0, "c"],
        ["right", 0, "c"],
    ]


def test_the_other_eye_s_grade_is_never_borrowed(column):
    columns = ["dr_grade=left_level", "dr_grade=right_level"]
    table = "image,left_level,right_level\n1_left,3,\n1_right,3,\n"
    assert column("dr_grade", EYES[:2], table, columns=columns) == [3, None]
    with pytest.raises(UserError, match=r"eye of a\.png is not known"):
        column("dr_grade", ABC, "image,left_level,right_level\na,1,2", columns=columns)


def test_a_folder_of_tables_names_what_it_passes_over(tmp_path, capsys):
    tables = {
        "first.txt": "image\tlevel\r\na\t3\r\n".encode("utf-16"),
        "sampleSubmission.csv": "image,level\na,0\nb,0\n",
        "README.txt": "Graded in 2026.",
    }
    options = {"labels": write_files(tmp_path / "tables", tables), "size": 16}
    out = ingest(write_eyes(tmp_path / "in", *ABC[:2]), out=tmp_path / "set", **options)
    assert list(table_of(out)["dr_grade"]) == [3, -1]
    printed = " ".join(capsys.readouterr().out.split())
    assert "sampleSubmission.csv is not read" in printed
    assert "README.txt is not read" in printed
    write_files(tmp_path / "tables", {"second.xls": b"\xd0\xcf\x11\xe0"})
    with pytest.raises(UserError, match=r"second\.xls cannot be opened"):
        ingest(tmp_path / "in", out=tmp_path / "other", **options)


@given(st.text(st.characters(categories=["L", "N", "S"], exclude_characters="|"), min_size=1))
def test_text_comes_back_as_it_was_saved(word):
    for encoding in ("utf-8", "utf-16"):
        data = f"image,site\na,{word}\n".encode(encoding)
        assert read_sheets("t.csv", data, header_score({}))[0].column(1) == [word]


@pytest.mark.parametrize("word", ["Zürich", "São Paulo", "Crèvecœur", "± 2 µm"])
def test_excel_s_plain_csv_keeps_its_accents(word):
    data = f"image,site\r\na,{word}\r\n".encode("cp1252")
    assert read_sheets("t.csv", data, header_score({}))[0].column(1) == [word]


def workbook_with(old, new):
    book = openpyxl.Workbook()
    for row in (["image", "level"], ["a", 2]):
        book.active.append(row)
    book.save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(changed := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return changed.getvalue()


def test_a_million_merged_rows_take_no_memory():
    merged = b'</sheetData><mergeCells><mergeCell ref="D1:Z1048576"/></mergeCells>'
    data = workbook_with(b"</sheetData>", merged)
    tracemalloc.start()
    (sheet,) = read_sheets("t.xlsx", data, header_score({}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sheet.rows == [(2, ["a", "2"])]
    assert peak < 10**7


def test_a_stray_cell_far_from_the_table_is_refused_and_an_empty_one_is_not():
    def with_cell(cell):
        return workbook_with(b"</sheetData>", b'<row r="1048576">%b</row></sheetData>' % cell)

    with pytest.raises(UserError, match="column Z and row 1,048,576"):
        read_sheets("t.xlsx", with_cell(b'<c r="Z1048576"><v>1</v></c>'), header_score({}))
    assert read_sheets("t.xlsx", with_cell(b'<c r="Z1048576" s="0"/>'), header_score({}))
