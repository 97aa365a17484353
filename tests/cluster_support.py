"""For the tests on the real two-node cluster of slurm/throwaway_cluster.py. They never skip."""

import json
import os
import subprocess
from contextlib import suppress

import psutil
import pytest
from support import cli, wait_for

from hpc_retina.cluster.attempts import Attempt

SLURM = ["--slurm", "cpu", "--cpus", 1, "--memory", "3G"]


def slurm(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


def processes(**wanted):
    """Those whose environment variables hold these texts."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            env = process.environ()
            if all(str(text) in env.get(name, "") for name, text in wanted.items()):
                found.append(process)
    return [process for process in found if process.pid != os.getpid()]


@pytest.fixture
def empty_queue(tmp_path, monkeypatch):
    """Also asserts that the test leaves no process behind."""
    assert "ClusterName             = throwaway" in slurm("scontrol", "show", "config")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("STARTED_BY", str(tmp_path))
    monkeypatch.setenv("SPT_NOENV", "1")  # or Ray's process titles would overwrite that
    yield
    for job in slurm("squeue", "-h", "-o", "%F").split():
        slurm("scancel", job)
    wait_for(lambda: not slurm("squeue", "-h"))
    wait_for(lambda: not processes(STARTED_BY=tmp_path), 30)


def job_of(folder):
    return Attempt.newest(folder).job_ids[0]


def log_of(folder):
    return "".join(log.read_text() for log in sorted(folder.glob("job/logs/*.out")))


def standing(folder):
    (one,) = json.loads(cli("status", folder, "--as-json"))
    return one


def gan(data, out, images):
    return ["train", "gan", "--data", data, "--preset", "smoke", "--images", images, "--out", out]
