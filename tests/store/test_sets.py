import io
import json
import os
import shutil
import zipfile
from pathlib import PurePosixPath

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import cli, images_of, json_of, table_of, write_eyes
from torch.utils.data import DataLoader

from hpc_retina import UserError, export, ingest, open_set
from hpc_retina.ingest.export import file_name
from hpc_retina.metrics.leakage import overlaps
from hpc_retina.store.atomic import checksum


def test_a_shard_opens_with_plain_h5py_in_the_documented_layout(data):
    manifest = json_of(data / "set.json")
    assert (manifest["format"], manifest["kind"], manifest["count"]) == (1, "images", 80)
    shard = data / "shards" / manifest["shards"][0]["name"]
    assert checksum(shard) == manifest["shards"][0]["sha256"]
    with h5py.File(shard) as file:
        images = file["images"]
        assert (images.shape, images.dtype) == ((30, 32, 32, 3), np.uint8)
        assert (images.chunks, images.compression) == ((1, 32, 32, 3), None)
        assert file["mask"].shape == (30, 32, 32)
        assert file["id"].asstr()[1] == "phantom000_right"
        assert file["patient"].asstr()[1] == "phantom000"
        assert list(file["quality"][:3]) == [2, 0, 0]


def test_workers_write_the_very_same_shards(photographs, data, tmp_path):
    labels = photographs / "labels.csv"
    out = ingest(photographs, labels=labels, size=32, shard_size=30, workers=2, out=tmp_path)
    assert json_of(out / "set.json")["shards"] == json_of(data / "set.json")["shards"]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_set_reads_right_under_dataloader_workers(data, context):
    dataset = open_set(data)
    assert dataset[0]["image"].shape == (3, 32, 32)  # so that a file is open before the fork
    batches = list(DataLoader(dataset, 7, num_workers=2, multiprocessing_context=context))
    images = torch.cat([batch["image"] for batch in batches]).permute(0, 2, 3, 1)
    assert (images.numpy() == images_of(data)).all()
    assert [name for batch in batches for name in batch["id"]] == list(dataset.table["id"])


def test_where_filters_by_name_or_code(data):
    table = table_of(data)
    wanted = table[(table["quality"] == 2) & table["split"].isin(["val", "test"])].index
    for where in ("quality=Reject split=val,TEST", {"quality": 2, "split": ["val", "test"]}):
        assert list(open_set(data, where).table["id"]) == list(wanted)


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("quality=usable", "none of its 80"),
        ("qualty=0", "mean quality"),
        ("split=tset", "no split"),
    ],
)
def test_a_filter_that_matches_nothing_is_an_error(data, where, cause):
    with pytest.raises(UserError, match=cause):
        open_set(data, where)


def test_a_lost_shard_is_named_and_a_repeat_rebuilds_it(photographs, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    (copy / "shards/00001.h5").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"00001\.h5"):
        open_set(copy)
    ingest(photographs, labels=photographs / "labels.csv", size=32, shard_size=30, out=copy)
    assert json_of(copy / "set.json") == json_of(data / "set.json")


def test_a_later_format_is_refused(data, tmp_path):
    (tmp_path / "set.json").write_text(json.dumps(json_of(data / "set.json") | {"format": 2}))
    with pytest.raises(UserError, match="Upgrade"):
        open_set(tmp_path)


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


def test_a_file_name_stays_text_in_a_spreadsheet(tmp_path):
    out = ingest(write_eyes(tmp_path / "in", "=1+1_left.png"), size=16, out=tmp_path / "set")
    table = pd.read_csv(export(out, out=tmp_path / "export") / "images.csv")
    assert list(table["id"]) == ["'=1+1_left"]


@given(st.text("./\\a%", min_size=1), st.text("./\\a%", min_size=1))
def test_an_exported_name_is_its_own_and_cannot_leave_the_folder(one, other):
    path = PurePosixPath(file_name(one))
    assert not path.is_absolute()
    assert ".." not in path.parts
    assert (file_name(one) == file_name(other)) == (one == other)


def test_an_export_names_its_files_in_utf8_whatever_the_locale(tmp_path):
    out = ingest(write_eyes(tmp_path / "in", "café.png"), size=16, out=tmp_path / "set")
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    cli("export", out, "--out", tmp_path / "pngs", env=ascii_only)
    assert (tmp_path / "pngs" / "images" / "café.png").exists()


def test_one_shared_photograph_gives_away_its_patient_under_another_name(data):
    first, second, third, fourth = table_of(data)["fingerprint"][:4]
    other = pd.DataFrame({"patient": ["x", "x", "y"], "fingerprint": [first, second, third]})
    assert list(overlaps(other, ["phantom000"], [first, fourth])) == [True, True, False]
