"""`train --track`, with each library writing to local files only."""

import getpass
import json
import shlex
import shutil
import socket
import sys
from types import SimpleNamespace

import pytest
from support import json_of, write_files

from hpc_retina import UserError, train
from hpc_retina.training import config, tracking

SETTINGS = {"lr": 0.125, "backbone": "/secret/weights", "target": "secret_column"}


@pytest.fixture(autouse=True)
def no_network_contact(tmp_path_factory, monkeypatch):
    """Where strace is installed, the library and its children may not try any IP address."""
    monkeypatch.setattr(tracking, "_PATIENCE_S", 600)  # for a busy machine
    folder = tmp_path_factory.mktemp("traces")
    if shutil.which("strace"):
        trace = ["strace", "-ff", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto", "-o"]
        command = shlex.join([*trace, str(folder / "trace"), sys.executable])
        write_files(folder, {"python": f'#!/bin/sh\nexec {command} "$@"\n'})
        (folder / "python").chmod(0o755)
        monkeypatch.setattr(tracking, "sys", SimpleNamespace(executable=folder / "python"))
    yield
    assert not [file for file in folder.glob("trace.*") if "AF_INET" in file.read_text()]


def private_words(run):
    return ["secret", str(run), socket.gethostname(), getpass.getuser(), sys.prefix]


def two_sessions(tracker, run):
    """A run that is killed after 32 images, and resumes from its checkpoint at 16."""
    run.mkdir()
    for steps in ((16, 32), (16, 32, 48)):
        lines = [{"images_seen": n, name: 1 / n} for n in steps for name in ("loss", "val_loss")]
        with tracking.tracking(tracker, run, SETTINGS):
            (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_mlflow_gets_one_resumed_run_of_numbers_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"file://{tmp_path}/store")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    two_sessions("mlflow", run := tmp_path / "run")
    (sent,) = (folder.parent for folder in tmp_path.glob("store/*/*/metrics"))
    for name in ("loss", "val_loss"):
        lines = [line.split() for line in (sent / "metrics" / name).read_text().splitlines()]
        assert [(int(step), float(v)) for _, v, step in lines] == [(n, 1 / n) for n in (16, 32, 48)]
    assert {file.name: file.read_text() for file in sent.glob("params/*")} == {"lr": "0.125"}
    assert [file.name for file in sent.glob("tags/*")] == ["mlflow.runName"]
    assert not list(sent.glob("artifacts/*"))
    facts = (sent / "meta.yaml").read_text().replace(str(tmp_path / "store"), "")
    assert not [word for word in private_words(run) if word in facts]


def test_wandb_gets_one_resumed_run_of_numbers_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("HOME", str(tmp_path))
    two_sessions("wandb", run := tmp_path / "run")
    sessions = sorted(run.glob("tracking/wandb/offline-run-*/*.wandb"))
    name = json_of(run / "tracking/wandb.json")["name"]
    assert [file.name for file in sessions] == [f"run-{name}.wandb"] * 2
    first, second = (file.read_bytes() for file in sessions)  # all that `wandb sync` would send
    assert [b"0.0625" in first, b"0.0625" in second, b"0.020833" in second] == [True, False, True]
    assert not [word for word in private_words(run) if word.encode() in first + second]
    assert not list(run.glob("tracking/wandb/offline-run-*/files/*"))


def test_a_tracker_that_fails_does_not_fail_the_training(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://")
    run = train("grader", data=data, preset="smoke", images=16, track="mlflow", out=tmp_path)
    assert "Not every number reached mlflow" in capsys.readouterr().out
    assert json_of(run / "run.json")["images_seen"] == 16


def test_a_missing_library_is_named_before_training(data, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'hpc-retina\[wandb\]'"):
        train("grader", data=data, track="wandb", out=tmp_path)
