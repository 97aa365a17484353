import io
import os
import shutil
import zipfile
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import cli, json_of, table_of, write_eyes, write_files

from hpc_retina import UserError, degrade, export, generate, ingest, open_set, status, verify
from hpc_retina.ingest.export_table import safe_name
from hpc_retina.store.sets import finish_set
from hpc_retina.store.shards import shard_paths, write_shard

PERSONAL = """\
image,level,yob,plz,hospital_nr,doc,has_hiv
{},2,1950,10115,77,Meier,1
{},0,1960,80331,78,Wu,0
"""


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """Two patients, each in a folder of their name, with columns that must not leave."""
    root, names = tmp_path_factory.mktemp("clinic"), ("Smith_John/left.png", "Roe_Ann/left.png")
    write_files(root, {"labels.csv": PERSONAL.format(*names)})
    options = {"labels": root / "labels.csv", "pattern": "^([^/]+)/", "size": 16}
    return ingest(write_eyes(root / "in", *names), **options, out=root / "set")


@pytest.mark.parametrize("name", ["folder", "one.zip"])
def test_an_export_holds_the_exact_pixels_and_columns(data, name, tmp_path):
    for _ in range(2):
        out = export(data, where="quality=reject", masks=True, out=tmp_path / name)
    assert list(tmp_path.iterdir()) == [out]
    root = zipfile.Path(out) if out.suffix else out
    table = pd.read_csv(io.BytesIO((root / "images.csv").read_bytes()))
    dataset = open_set(data, "quality=reject")
    assert list(table["dr_grade"]) == list(dataset.table["dr_grade"])
    for file, item in zip(table["file"], dataset, strict=True):
        pixels = np.asarray(Image.open(io.BytesIO((root / file).read_bytes())))
        assert (pixels == item["image"].permute(1, 2, 0).numpy()).all()
        assert (root / file.replace("images", "masks/field_of_view")).exists()


def test_only_standard_columns_leave_and_no_source_folder(clinic, tmp_path):
    out = export(clinic, masks=True, out=tmp_path / "one.zip")
    assert not [word for word in (b"Smith", b"Roe_", b"Meier") if word in out.read_bytes()]
    table = pd.read_csv(io.BytesIO(zipfile.Path(out, "images.csv").read_bytes()))
    assert set(table.columns) == {
        *("file", "id", "patient", "split", "patient_known"),
        *("quality", "dr_grade", "laterality", "circle_found"),
    }
    assert table["patient"].nunique() == table["file"].nunique() == 2
    assert all(zipfile.Path(out, file).exists() for file in table["file"])


def test_named_columns_and_folders_are_exported(clinic, tmp_path):
    table = pd.read_csv(export(clinic, columns=["yob", "source"], out=tmp_path) / "images.csv")
    assert list(table["yob"]) == [1960, 1950]
    assert list(table["file"]) == ["images/Roe_Ann/left.png", "images/Smith_John/left.png"]
    with pytest.raises(UserError, match=r"no column yop\. Did you mean yob"):
        export(clinic, columns="yop", out=tmp_path / "other")


def test_hidden_names_keep_a_patients_images_together(data, tmp_path):
    out = export(data, where="split=test", hide_names=True, out=tmp_path / "one.zip")
    table = pd.read_csv(io.BytesIO(zipfile.Path(out, "images.csv").read_bytes()))
    assert b"phantom" not in out.read_bytes()
    assert table["id"].is_unique and set(table["patient"].value_counts()) == {2}


def test_predicted_masks_are_exported(tmp_path):
    odds, (path,) = np.arange(256, dtype=np.uint8).reshape(16, 16), shard_paths(tmp_path / "s", 1)
    with write_shard(path, 16, predictions=["vessels"]) as shard:
        row = {"id": "a", "patient": "a", "split": "test"}
        shard.add(np.dstack([odds] * 3), odds > 0, row, predictions={"vessels": odds})
    finish_set(tmp_path / "s", [path], {"command": "segment", "settings": {}, "inputs": {}})
    mask = Image.open(export(tmp_path / "s", out=tmp_path / "e") / "predictions/vessels/a.png")
    assert (np.asarray(mask) == np.where(odds >= 128, 255, 0)).all()


def test_not_screened_and_synthetic_follow_a_set_everywhere(trained, tmp_path, capsys):
    made = generate(trained("gan"), count=2, screen=False, out=tmp_path / "generated")
    steps = [
        lambda source: degrade(data=source, out=tmp_path / "degraded"),
        lambda source: export(source, out=tmp_path / "export"),
    ]
    for step in steps:
        capsys.readouterr()
        made = step(made)
        said = capsys.readouterr().out
        assert "Synthetic: " in said and "Not screened: " in said
    table = pd.read_csv(made / "images.csv")
    assert table["synthetic"].all() and not table["screened"].any()
    assert json_of(made / "export.json")["synthetic"]["screened"] is False
    assert "Not screened" in Image.open(made / table["file"][0]).text["Description"]
    write_eyes(made / "images", "recognisable_as_a_fundus.png")
    again = ingest(made / "images", size=32, out=tmp_path / "again")
    assert json_of(again / "set.json")["synthetic"]["screened"] is False


@pytest.mark.parametrize("screen", [True, False])
def test_a_synthetic_export_has_a_data_card(data, trained, tmp_path, screen):
    run = trained("gan", condition="quality")
    made = generate(run, count=3, screen=screen, out=tmp_path / "set")
    with zipfile.ZipFile(export(made, out=tmp_path / "shared.zip")) as archive:
        card = archive.read("DATA_CARD.md").decode()
    assert card == (export(made, out=tmp_path / "folder") / "DATA_CARD.md").read_text()
    train = table_of(data).query("split == 'train'")
    assert f"{len(train)} images of {train['patient'].nunique()} patients" in card
    assert "3 images of 32 px. **They are synthetic" in card and "`train gan`" in card
    assert ("Every image passed" in card) == screen != ("not screened" in card)
    assert all(warning in card for warning in json_of(run / "run.json")["warnings"])
    assert "phantom" not in card and str(run.parent) not in card


def test_a_repeated_zip_export_deletes_only_its_own_files(clinic, tmp_path):
    out = export(clinic, out=tmp_path / "one.zip")
    write_files(tmp_path / "one.zip.work", {"notes.txt": "mine", "job/script.sh": "mine"})
    export(clinic, out=out)
    assert len(list(tmp_path.glob("one.zip.work/**/*.*"))) == 2


@pytest.mark.parametrize("gone", ["images", "masks/field_of_view", "images.csv", "one picture"])
def test_an_export_whose_files_are_gone_is_not_finished(clinic, tmp_path, gone):
    def files():
        return {file for file in tmp_path.rglob("*.*") if "job" not in file.parts}

    export(clinic, masks=True, out=tmp_path)
    whole = files()
    path = next(tmp_path.glob("images/*/*.png")) if gone == "one picture" else tmp_path / gone
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert status(tmp_path)[0].state == "unfinished" or not gone.startswith("images")
    with pytest.raises(UserError, match="Repeat"):
        verify(tmp_path)
    edited = next(file for file in files() if file.suffix == ".png")
    edited.write_text("corrected by hand")
    export(clinic, masks=True, out=tmp_path)
    assert files() == whole and edited.read_text() == "corrected by hand"


def test_a_file_name_stays_text_in_a_spreadsheet(tmp_path):
    out = ingest(write_eyes(tmp_path / "in", "=1+1_left.png"), size=16, out=tmp_path / "set")
    table = pd.read_csv(export(out, out=tmp_path / "export") / "images.csv")
    assert list(table["id"]) == ["'=1+1_left"]


@given(st.text("./\\a%", min_size=1), st.text("./\\a%", min_size=1))
def test_an_exported_name_is_its_own_and_cannot_leave_the_folder(one, other):
    path = PurePosixPath(safe_name(one))
    assert not path.is_absolute()
    assert ".." not in path.parts
    assert (safe_name(one) == safe_name(other)) == (one == other)


def test_an_export_names_its_files_in_utf8_whatever_the_locale(tmp_path):
    out = ingest(write_eyes(tmp_path / "in", "café.png"), size=16, out=tmp_path / "set")
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    cli("export", out, "--out", tmp_path / "pngs", env=ascii_only)
    assert (tmp_path / "pngs" / "images" / "café.png").exists()
