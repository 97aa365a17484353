import json
import shutil

import h5py
import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import torch
from pydantic import TypeAdapter
from support import images_of, json_of, table_of
from torch.utils.data import DataLoader

from hpc_retina import UserError, ingest, open_set, verify
from hpc_retina.config.base import BACKBONE
from hpc_retina.config.placement import Where
from hpc_retina.store import pretrained, sets
from hpc_retina.store.atomic import checksum
from hpc_retina.store.shards import write_shard
from hpc_retina.store.tables import describe_where, matches
from hpc_retina.store.tensors import read_tensors, write_tensors


def test_a_shard_opens_with_plain_h5py_in_the_documented_layout(data):
    manifest = json_of(data / "set.json")
    assert (manifest["format"], manifest["kind"], manifest["count"]) == (2, "images", 80)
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
    ("where", "rows"),
    [
        ("dr_grade<2", [0]),
        ("dr_grade>0 dr_grade<=2", [1]),
        ("quality!=reject", [0, 2]),
        ("quality>=usable", [1, 2]),
        ("dr_grade!=unknown", [0, 1, 2]),
        ("dioptres<0", [0, 1]),
        ("dioptres=unknown", [3]),
        ("dioptres!=unknown", [0, 1, 2]),
        ("laterality!=LEFT", [1]),
        ("id==a<b", [3]),
    ],
)
def test_where_compares_and_leaves_out_unknown_values(where, rows):
    table = pd.DataFrame(
        {
            "id": ["a", "b", "c", "a<b"],
            "dr_grade": [0, 2, 4, -1],
            "quality": [0, 2, 1, -1],
            "dioptres": [-1.0, -2.5, 0.0, np.nan],
            "laterality": ["left", "right", "", ""],
        }
    )
    parse = TypeAdapter(Where).validate_python
    assert list(np.flatnonzero(matches(table, parse(where)))) == rows
    assert parse(describe_where(parse(where))) == parse(where)


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("quality=usable", "none of its 80"),
        ("qualty=0", "mean quality"),
        ("split=tset", "no split"),
        ("split<test", "column of numbers"),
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
    (tmp_path / "set.json").write_text(json.dumps(json_of(data / "set.json") | {"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        open_set(tmp_path)


def flip_a_pixel(shard, row):
    with h5py.File(shard) as file:
        offset = file["images"].id.get_chunk_info(row).byte_offset + 1500
    with shard.open("r+b") as file:
        file.seek(offset)
        file.write(b"rot")


def test_a_damaged_image_is_noticed_when_it_is_read_and_no_other_is_read_for_that(
    data, tmp_path, monkeypatch
):
    copy = shutil.copytree(data, tmp_path / "copy")
    flip_a_pixel(copy / "shards/00000.h5", row=3)
    monkeypatch.delattr(sets, "require_intact")
    dataset = open_set(copy)
    assert (dataset[2]["image"].permute(1, 2, 0).numpy() == images_of(data)[2]).all()
    with pytest.raises(UserError, match=r"00000\.h5 cannot be read: row 3 of images"):
        dataset[3]


def test_a_changed_label_and_a_swapped_shard_are_noticed(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    with h5py.File(copy / "shards/00001.h5", "r+") as file:
        file["quality"][0] = 1
    with pytest.raises(UserError, match="its columns do not match"):
        open_set(copy)
    with h5py.File(copy / "shards/00000.h5", "r+") as file:
        for name in ("images", "checksums"):
            file[name][0] = file[name][1]
    with pytest.raises(UserError, match="its checksums are not those"):
        sets.ImageSet(copy).image(0)


def test_verify_changes_nothing_while_shards_are_out_of_reach(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    (copy / "shards").rename(tmp_path / "away")
    with pytest.raises(UserError, match="3 of 3 shards"):
        verify(copy)
    (tmp_path / "away").rename(copy / "shards")
    verify(copy)
    flip_a_pixel(copy / "shards/00001.h5", row=0)
    with pytest.raises(UserError, match="1 of 3 shards"):
        verify(copy)
    assert json_of(copy / "set.json") == json_of(data / "set.json")
    assert (copy / "damaged/00001.h5").exists()


def test_a_rebuilt_shard_that_differs_never_joins_the_set(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    (shard := copy / "shards/00001.h5").unlink()
    with pytest.raises(UserError, match="does not match its checksum"), write_shard(shard, 32):
        pass
    assert not shard.exists()


def test_weights_may_share_memory_and_their_file_follows_the_umask(tmp_path):
    whole = torch.arange(6.0).reshape(2, 3)
    tensors = {"whole": whole, "again": whole, "row": whole[1], "turned": whole.T}
    write_tensors(tmp_path / "weights", "model", tensors, {})
    read = read_tensors(tmp_path / "weights", "model")[0]
    assert all(torch.equal(read[name], tensor) for name, tensor in tensors.items())
    (tmp_path / "plain").touch()
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_a_default_model_is_fetched_at_its_pinned_revision(tmp_path, monkeypatch):
    asked = []

    def download(name, file, revision):
        asked.append(revision)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, revision: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert pretrained.fetch(BACKBONE) == tmp_path
    assert [len(revision) for revision in asked] == [40, 40]
