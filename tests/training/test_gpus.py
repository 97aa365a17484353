"""Builds of torch, drivers and cards that do not fit one another, through stand-ins."""

import warnings

import pytest
import torch

from hpc_retina import UserError, doctor, generate, train
from hpc_retina.cluster.processes import local_resources
from hpc_retina.config.profiles import GPUS_VARIABLE
from hpc_retina.training.devices import pick_device
from hpc_retina.training.gpus import is_gpu_fault, usable_gpus

ADVICE = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."


@pytest.fixture
def machine(monkeypatch):
    def pretend(count=1, cuda="13.0", hip=None, capability=(8, 6), driver_fits=True, allocated=0):
        def is_available():
            if not driver_fits:
                warnings.warn("The NVIDIA driver is too old (found 12020). Update.", stacklevel=1)
            return driver_fits

        monkeypatch.setenv(GPUS_VARIABLE, str(allocated))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_100"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla V100")

    return pretend


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"driver_fits": False}, r"found 12020.*driver 580.*TORCH=cu126"),
        ({"capability": (7, 0)}, "no kernels for the Tesla V100.*TORCH=cu126"),
        ({"capability": (12, 0), "cuda": "12.6"}, "no kernels.*TORCH=cu130"),
        ({"count": 0, "cuda": None, "allocated": 1}, "built without CUDA"),
        ({"count": 0, "allocated": 2}, "sees 0 of the job's 2 GPUs"),
        ({"cuda": None, "hip": "7.0"}, "AMD GPUs, which are not supported"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_refused(facts, message, machine, tmp_path, capsys):
    machine(**facts)
    for use in (pick_device, lambda: local_resources(uses_torch=True)):
        with pytest.raises(UserError, match=message):
            use()
    with pytest.raises(UserError, match="Problems found: 1"):
        doctor(folder=tmp_path)
    assert "PROBLEM" in capsys.readouterr().out


def test_an_array_does_not_run_on_the_cpu_while_it_holds_a_gpu(trained, machine, tmp_path):
    run = trained("gan")
    machine(driver_fits=False, allocated=1)
    with pytest.raises(UserError, match="driver 580"):
        generate(run, count=4, workers=1, out=tmp_path)


def test_more_gpus_than_images_in_a_batch_are_left_idle(data, machine, tmp_path, capsys):
    machine(count=8)
    assert usable_gpus() == 8
    train("vae", data=data, preset="smoke", batch_size=4, dry_run=True, out=tmp_path)
    assert "Workers: 4." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cause", "fault"),
    [
        ("CUDA error: uncorrectable ECC error encountered", True),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", True),
        ("CUDA error: device-side assert triggered", False),
        ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", False),
        ("Expected all tensors to be on the same device, but found cuda:0 and cpu", False),
    ],
)
def test_only_a_failing_card_or_driver_is_a_gpu_fault(cause, fault):
    assert is_gpu_fault(RuntimeError(cause + ADVICE)) == fault


def test_a_cuda_failure_is_reported_by_its_cause():
    from ray.train import WorkerGroupError

    from hpc_retina.cluster.ray.train import cause_of

    failures = {
        0: RuntimeError("Connection closed by peer"),
        1: RuntimeError("CUDA error: an illegal memory access" + ADVICE),
    }
    cause = cause_of(WorkerGroupError(str(failures[1]), failures))
    assert cause == "RuntimeError: CUDA error: an illegal memory access"
