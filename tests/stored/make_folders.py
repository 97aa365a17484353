"""Make `format-1.tar.xz`: tiny folders of every kind, as commit 0034902 wrote them.

The script needs that commit's code, and only phantoms go into the folders:

    git worktree add ../release 0034902
    PYTHONPATH=../release python tests/stored/make_folders.py tests/stored/format-1.tar.xz

The archive stands for what users have on their disks, so never make it again with newer code. Add
another archive when a format changes. `commands.json` inside gives the command behind each folder.
"""

import json
import os
import shlex
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

os.environ["OMP_NUM_THREADS"] = "1"

import torch
from hpc_retina.jobs import demo
from transformers import Dinov2Config, Dinov2Model

from hpc_retina.cli.main import main as hpc_retina
from hpc_retina.training.loop import Loop

HOST, HOME = "login.example", "/home/user/study"
PHOTOGRAPHS = "--data sets/photographs --size 32"
SHORT = "--images 32 --batch-size 4 --validations 2"

SETS = {
    "sets/photographs": "ingest sources/photographs --labels sources/photographs/labels.csv "
    "--size 64 --shard-size 16",
    "sets/scans": "ingest sources/scans --dataset sources/scans/recipe.toml",
}
METHODS = {
    "gan": f"gan {PHOTOGRAPHS} --preset smoke --latent-size 4 --condition quality",
    "vae": f"vae {PHOTOGRAPHS} --preset smoke --latent-size 4 --width 2",
    "kaplan-gan": f"gan {PHOTOGRAPHS} --preset kaplan --latent-size 4 --width 2",
    "kaplan-vae": "vae --data sets/photographs --size 16 --preset kaplan --width 2",
    "enhancer": f"enhancer {PHOTOGRAPHS} --preset smoke",
    "ote-gan": f"enhancer {PHOTOGRAPHS} --preset ote-gan --widths 4 4 --critic-widths 4 4",
    "grader": f"grader {PHOTOGRAPHS} --preset smoke --width 2",
    "dinov2-grader": f"grader {PHOTOGRAPHS} --preset cpu --backbone sources/backbone",
    "layers": "layers --data sets/scans --preset smoke --width 4",
}
SEARCH = f"tune sources/space.toml {PHOTOGRAPHS}"
SPACE = """\
method = "grader"
preset = "smoke"
trials = 3
early_stopping = false

[settings]
images = 32
batch_size = 4
width = 2
average_images = 8

[space]
rate = { low = 1e-3, high = 3e-2, log = true }

[baselines.slow]
rate = 1e-4
"""
RESULTS = {
    "runs/rathke": "train layers --data sets/scans --preset rathke --modes 2",
    "sets/generated": "generate runs/gan --count 6 --shard-size 3 --mix equal",
    "sets/unscreened": "generate runs/kaplan-vae --count 2 --no-screen",
    "sets/degraded": "degrade --data sets/photographs --where split=test",
    "sets/enhanced": "enhance runs/enhancer --data sets/degraded",
    "sets/segmentation": "segment runs/layers --data sets/scans",
    "searches/finished": SEARCH,
    "results/grading": "grade runs/grader --data sets/photographs",
    "results/thickness": "assess sets/segmentation",
    "results/enhancement": "assess sets/enhanced --input sets/degraded "
    "--reference sets/photographs",
    "exports/folder": "export sets/generated",
    "exports/generated.zip": "export sets/generated --masks",
}


def write_sources() -> None:
    with mock.patch.multiple(demo, _SIDE=96, _BORDER=(12, 3), _B_SCANS=3, _COLUMNS=48):
        demo.write_phantoms(Path("sources/photographs"), 16)
        demo.write_scan_phantoms(Path("sources/scans"), demo._SCANNED)
    Path("sources/space.toml").write_text(SPACE)
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
    Dinov2Model(Dinov2Config(**shape, image_size=28, patch_size=14)).save_pretrained(
        "sources/backbone"
    )


def run(out: str, command: str, cancel_at_step: int | None = None) -> list[str]:
    """Run a command, and perhaps cancel it as `hpc-retina cancel` would. Returns its words."""
    words, steps, step = [*shlex.split(command), "--out", out], [], Loop.step

    def counted(loop: Loop, batch: dict) -> None:
        step(loop, batch)
        steps.append(None)

    def watch(file: Path):
        return lambda: len(steps) == cancel_at_step

    with (
        mock.patch.object(Loop, "step", counted),
        mock.patch("hpc_retina.cluster.gangs.watch", watch),
    ):
        assert hpc_retina(words) == (1 if cancel_at_step else 0), words
    return words


def make_folders() -> None:
    write_sources()
    commands = {out: run(out, command) for out, command in SETS.items()}
    for name, method in METHODS.items():
        commands[f"runs/{name}"] = run(f"runs/{name}", f"train {method} {SHORT}")
        commands[f"half/{name}"] = run(f"half/{name}", f"train {method} {SHORT}", cancel_at_step=6)
    commands |= {out: run(out, command) for out, command in RESULTS.items()}
    commands["searches/half"] = run("searches/half", SEARCH, cancel_at_step=14)
    Path("commands.json").write_text(json.dumps(commands, indent=1))


def pack(folder: Path, archive: Path) -> None:
    """Leave out what names this machine and, to save room, figures and spare checkpoints."""
    for file in [*folder.rglob("*.json"), *folder.rglob("*.ended"), *folder.rglob("*.html")]:
        file.write_text(file.read_text().replace(str(folder), HOME))
    for events in list(folder.rglob("events.out.*")):
        events.unlink()
    for samples in [*folder.glob("runs/*/samples"), *folder.glob("searches/finished/*/*/samples")]:
        shutil.rmtree(samples)
    for checkpoints in folder.rglob("checkpoints"):
        for spare in sorted(checkpoints.iterdir())[:-1]:
            spare.unlink()
    for figure in [*folder.rglob("*.html"), *folder.rglob("*.pdf")]:
        figure.write_bytes(b"")

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for entry in sorted(folder.iterdir()):
            tar.add(entry, entry.name, filter=anonymous)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, mock.patch("socket.gethostname", lambda: HOST):
        study = Path(scratch).resolve() / "study"
        study.mkdir()
        os.environ["XDG_CACHE_HOME"] = scratch
        os.chdir(study)
        make_folders()
        pack(study, archive)
