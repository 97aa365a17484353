import ipaddress
import json
import os
import shutil
import subprocess
import sys

import one_worker
import psutil
import pytest
import torch
from support import cli, has_progress, json_of, start, wait_for

from hpc_retina import train
from hpc_retina.registry import BUILT_IN_METHODS
from hpc_retina.training.distributed import DistributedContext


@pytest.fixture(scope="module")
def stepped(data_for, tmp_path_factory):
    out = tmp_path_factory.mktemp("workers")
    sets = {method: str(data_for(method)) for method in BUILT_IN_METHODS}
    command = [sys.executable, one_worker.__file__, json.dumps(sets), out]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(2)]
    one_worker.work(sets, out, DistributedContext(torch.device("cpu")))
    assert [worker.wait(300) for worker in workers] == [0, 0]
    return lambda method, rank, size: torch.load(out / f"{method}-{rank}-of-{size}.pt")


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_two_workers_hold_identical_parameters_and_statistics(method, stepped):
    torch.testing.assert_close(stepped(method, 0, 2)[1], stepped(method, 1, 2)[1], rtol=0, atol=0)


@pytest.mark.parametrize("method", ["vae", "enhancer", "gan", "grader", "layers", "vessel-gan"])
def test_two_workers_on_uneven_shares_get_the_gradients_of_one(method, stepped):
    """Those with BatchNorm too, since with so few images each it is synchronised."""
    alone, together = stepped(method, 0, 1)[0], stepped(method, 1, 2)[0]
    assert sum(bool(gradient.any()) for gradient in alone.values()) >= 8
    for name, gradient in alone.items():
        assert (together[name] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-6, name


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_two_workers_validate_as_one_does(method, stepped):
    assert stepped(method, 0, 1)[2] == stepped(method, 0, 2)[2] == stepped(method, 1, 2)[2] != "{}"


def test_ray_stays_on_loopback_dies_with_its_command_and_resumes_exactly(data, tmp_path):
    words = ["train", "gan", "--data", data, "--preset", "smoke", "--images", 480, "--workers", 2]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    # Both go on from a run that one worker began.
    shutil.copytree(train("gan", data=data, preset="smoke", images=16, out=whole), killed)
    with start(*words, "--out", killed, "--checkpoint-minutes", 0.002) as process:
        wait_for(lambda: has_progress(killed, 17) or process.poll())
        family = psutil.Process(process.pid).children(recursive=True)
        pids = {member.pid for member in family}
        sockets = [one for one in psutil.net_connections("inet") if one.pid in pids]
        process.kill()
    assert len(sockets) > 10
    for end in (end for one in sockets for end in (one.laddr, one.raddr) if end):
        assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, end

    def gone(member):
        return not member.is_running() or member.status() == psutil.STATUS_ZOMBIE

    wait_for(lambda: all(map(gone, family)), 60)
    assert json_of(killed / "run.json")["images_seen"] == 16
    cli(*words, "--out", killed)
    cli(*words, "--out", whole)
    stretches = json_of(killed / "run.json")["computation"]
    assert [(stretch["from_images"], stretch["workers"]) for stretch in stretches] == [
        (0, 1),
        (16, 2),
    ]
    assert (killed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
