"""A dry run happens on a login node, so it must read little, whatever the set's size."""

import re

import numpy as np
import psutil
import pytest

from hpc_retina import train, tune
from hpc_retina.store.sets import finish_set
from hpc_retina.store.shards import ShardReader, shard_paths, write_shard
from hpc_retina.training import job


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("gan", {}),
        ("vae", {}),
        ("enhancer", {}),
        ("segmenter", {}),
        ("grader", {"network": "dinov2", "size": 32}),
        ("grader", {"simulate_faults": True}),
    ],
)
def test_a_dry_run_reads_no_image(
    method, options, data_for, backbone, tmp_path, monkeypatch, capsys
):
    data = data_for(method)
    if "network" in options:
        options = {**options, "backbone": str(backbone[0])}
    monkeypatch.setattr(ShardReader, "read", lambda *_: pytest.fail("An image was read."))
    preset = "default" if "network" in options else "smoke"
    train(method, data=data, preset=preset, out=tmp_path / "run", dry_run=True, **options)
    assert "The result will take about" in capsys.readouterr().out


@pytest.mark.parametrize("preset", ["smoke", "rathke"])
def test_a_dry_run_reads_no_bscan(preset, scans, tmp_path, monkeypatch, capsys):
    scan = "hpc_retina.tasks.oct_layers.data.ScanDataset.scan"
    monkeypatch.setattr(scan, lambda *_: pytest.fail("A B-scan was read."))
    train("layers", data=scans, preset=preset, out=tmp_path / "run", dry_run=True)
    assert "The result will take about" in capsys.readouterr().out


def blank_set(path, shards):
    """Shards of 100 black images. The column `shard` says which one an image is in."""
    paths, image = shard_paths(path, shards), np.zeros((16, 16, 3), np.uint8)
    for index, file in enumerate(paths):
        with write_shard(file, 16) as shard:
            for number in range(100):
                name, split = f"{index}-{number}", "train" if number % 4 else "val"
                row = {"id": name, "patient": name, "split": split, "shard": index}
                row |= {"quality": number % 3, "dr_grade": 0}
                shard.add(image, image[..., 0], row)
    finish_set(path, paths, {"command": "ingest", "settings": {}, "inputs": {}})
    return path


@pytest.fixture(scope="module")
def small_and_large(tmp_path_factory):
    return [blank_set(tmp_path_factory.mktemp("blank"), shards) for shards in (4, 40)]


@pytest.fixture
def little_to_read(monkeypatch):
    monkeypatch.setattr(job, "_DRY_RUN_LABEL_BYTES", 400_000)


@pytest.mark.usefixtures("little_to_read")
@pytest.mark.parametrize("command", ["train", "tune"])
def test_a_dry_run_reads_no_more_of_a_larger_set(command, small_and_large, tmp_path, capsys):
    def bytes_read(data):
        before = psutil.Process().io_counters().read_chars
        if command == "train":
            train("gan", data=data, preset="smoke", out=tmp_path / "run", dry_run=True)
        else:
            tune("smoke", data=data, out=tmp_path / "search", dry_run=True)
        return psutil.Process().io_counters().read_chars - before

    small, large = small_and_large
    bytes_read(small)  # imports are reads too
    assert bytes_read(large) < 1.3 * bytes_read(small)
    assert re.search(r"checks one shard in 10.*\nFitting on 300 train", capsys.readouterr().out)


@pytest.mark.usefixtures("little_to_read")
def test_a_dry_run_does_not_refuse_what_only_its_sample_lacks(small_and_large, tmp_path, capsys):
    options = {"where": "shard=3", "preset": "smoke", "out": tmp_path / "run", "dry_run": True}
    train("gan", data=small_and_large[1], **options)
    printed = capsys.readouterr().out
    assert "Fitting on 75 train" in printed and "one shard in" not in printed
