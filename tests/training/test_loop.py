"""The loop's own parts: the data loader, the checkpoint writer and what run.json records."""

import errno
import platform
import resource

import pytest
import torch
from support import json_of

from hpc_retina import UserError, train
from hpc_retina.errors import DamagedFile
from hpc_retina.tasks.synthesis.vae import Vae
from hpc_retina.training import checkpoints
from hpc_retina.training.devices import keep_freed_memory


def test_loader_workers_change_no_weight_also_after_a_resume(data, tmp_path):
    for name, workers in (("thread", 0), ("processes", 2)):
        options = {"data": data, "preset": "smoke", "loader_workers": workers}
        for images in (24, 48):
            train("gan", images=images, out=tmp_path / name, **options)
    thread, processes = (json_of(tmp_path / name / "run.json") for name in ("thread", "processes"))
    assert processes["model_sha256"] == thread["model_sha256"]


def test_an_error_in_a_loader_worker_reaches_the_user_as_it_is(data, tmp_path, monkeypatch):
    def batch(self, sampler):
        raise DamagedFile(f"Worker {torch.utils.data.get_worker_info().id} cannot read it.")

    monkeypatch.setattr(Vae, "batch", batch)
    with pytest.raises(UserError, match=r"^Worker 0 cannot read it\.$"):
        train("vae", data=data, preset="smoke", loader_workers=1, out=tmp_path)


def test_a_checkpoint_that_cannot_be_written_stops_the_run(data, tmp_path, monkeypatch):
    def write_tensors(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoints, "write_tensors", write_tensors)
    with pytest.raises(OSError, match="No space left"):
        train("vae", data=data, preset="smoke", images=10**6, out=tmp_path)


def test_run_json_records_how_each_stretch_was_computed(data, tmp_path):
    options = {"data": data, "preset": "smoke", "out": tmp_path}
    train("vae", images=8, precision="float32", **options)
    train("vae", images=16, **options)  # on a CPU, it keeps the precision that it began with
    train("vae", images=24, precision="bfloat16", micro_batch=4, **options)
    first, second = json_of(tmp_path / "run.json")["computation"]
    assert first == first | {"from_images": 0, "precision": "float32", "compiled": False}
    assert (first["workers"], first["device"], first["micro_batch"]) == (1, "cpu", None)
    assert second == first | {"from_images": 16, "precision": "bfloat16", "micro_batch": 4}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_large_tensor_reuses_the_pages_of_one_that_was_freed():
    keep_freed_memory()
    faults = []
    for _ in range(6):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        torch.ones(2**24)
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    assert min(faults) < 30
