"""Folders that commit 0034902 made still open, verify, repeat and resume."""

import shutil
import tarfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import pandas as pd
import pytest
import torch
from support import encoded, eye, images_of, json_of, table_of, write_files

import hpc_retina
from hpc_retina.cli.main import main
from hpc_retina.config.base import Added
from hpc_retina.store.atomic import checksum
from hpc_retina.store.runs import read_metrics
from hpc_retina.store.volumes import VolumeSet
from hpc_retina.tasks.grading import config as grading

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")
METHODS = [
    *("gan", "vae", "kaplan-gan", "kaplan-vae"),
    *("enhancer", "ote-gan", "grader", "dinov2-grader", "layers"),
]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def study(unpacked, tmp_path, monkeypatch):
    """A copy of the stored folders, as the working directory."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "study"))
    return Path.cwd()


def commands():
    return json_of(Path("commands.json"))


def repeat(folder, *flags):
    """Type the command that made `folder` again. A later flag overrides an earlier one."""
    assert main([*commands()[folder], *flags]) == 0


def checksums(folder):
    return {file: checksum(file) for file in Path(folder).rglob("*") if file.is_file()}


def weights(run):
    return torch.cat(
        [w.flatten().float() for w in hpc_retina.load_model(run).state_dict().values()]
    )


def test_status_shows_every_folder_and_verify_passes_the_finished_ones(study):
    states = {str(one.folder.relative_to(study)): one.state for one in hpc_retina.status(study)}
    folders = [name for name in commands() if not name.endswith(".zip")]
    assert states == {name: "cancelled" if "half" in name else "finished" for name in folders}
    hpc_retina.verify(["sets", "runs", "results", "searches/finished", "exports"])


def test_runs_and_assessments_are_compared_and_a_grading_says_what_it_lacks(study):
    for folder, measure in (("runs/grader", "auroc"), ("results/enhancement", "psnr")):
        table = hpc_retina.compare(folder, out=f"tables/{measure}") / "table.csv"
        assert measure in set(pd.read_csv(table)["measure"])
    with pytest.raises(hpc_retina.UserError, match="Repeat its `grade` command"):
        hpc_retina.compare("results/grading", out="tables/grading")


def test_sets_and_models_open(study):
    photographs = hpc_retina.open_set("sets/photographs", "split=train quality=good")
    assert (len(photographs), photographs[0]["image"].shape) == (17, (3, 64, 64))
    assert hpc_retina.open_set("sets/scans")[0]["bscans"].shape == (3, 160, 48)
    assert hpc_retina.open_set("sets/segmentation")[0]["boundaries"].shape == (3, 8, 48)
    for name in ("generated", "unscreened", "degraded", "enhanced"):
        assert hpc_retina.open_set(f"sets/{name}")[0]["image"].any()
    for run in [*Path("runs").iterdir(), Path("searches/finished/trials/0002")]:
        assert weights(run).isfinite().all()


def test_a_repeat_finds_each_finished_folder_finished_and_changes_nothing(study, capsys):
    before = checksums(study)
    for folder in (name for name in commands() if "half" not in name):
        repeat(folder)
        assert "Already finished" in capsys.readouterr().out, folder
    assert checksums(study) == before


@pytest.mark.parametrize("method", METHODS)
def test_a_half_trained_run_resumes(study, method, capsys):
    """It takes two more steps, so it must end near the run that the old code finished."""
    repeat(f"half/{method}", "--precision", "float32")
    assert "Resuming at 24 images" in capsys.readouterr().out
    resumed, whole = (json_of(Path(kind, method, "run.json")) for kind in ("half", "runs"))
    assert (resumed["images_seen"], resumed["model_images"]) == (32, whole["model_images"])
    assert [one["images_seen"] for one in read_metrics(Path("half", method))][-1] == 32
    ours, theirs = weights(f"half/{method}"), weights(f"runs/{method}")
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_a_resumed_enhancer_goes_on_with_its_own_losses(study):
    repeat("half/enhancer", "--precision", "float32")
    resumed, whole = (
        pd.DataFrame(read_metrics(Path(kind, "enhancer"))).groupby("images_seen").last().loc[32]
        for kind in ("half", "runs")
    )
    for name in ("paired", "vessels", "transport", "identity"):
        assert resumed[name] == pytest.approx(whole[name], rel=0.05), name


class NextRelease(grading.GraderConfig):
    """The grader with a setting that the stored folders do not know, and with another preset."""

    label_noise: Annotated[float, Added(before=0.0)] = 0.1
    """It has no effect."""

    presets: ClassVar = {
        "smoke": grading.GraderConfig.presets["smoke"] | {"lr": 0.5, "label_noise": 0.2}
    }


def test_a_new_setting_and_a_changed_preset_leave_old_folders_as_they_were(
    study, monkeypatch, capsys
):
    monkeypatch.setattr(grading, "GRADER", replace(grading.GRADER, config=NextRelease))

    def settings(run):
        recorded = json_of(Path(run, "run.json"))["recipe"]["settings"]
        return recorded["label_noise"], recorded["lr"]

    for folder in ("runs/grader", "searches/finished"):
        repeat(folder)
        assert "Already finished" in capsys.readouterr().out
    repeat("half/grader")
    assert "Resuming at 24 images" in capsys.readouterr().out
    assert settings("half/grader") == (0.0, 0.01)
    repeat("runs/grader", "--out", "new", "--images", "4")
    assert settings("new") == (0.2, 0.5)
    assert main([*commands()["runs/grader"], "--label-noise", "0.1"]) == 1
    assert "label_noise was 0.0 and is now 0.1" in capsys.readouterr().err


def test_a_finished_run_can_be_made_longer(study, capsys):
    repeat("runs/grader", "--images", "40")
    assert "Resuming at 32 images" in capsys.readouterr().out
    assert json_of(Path("runs/grader/run.json"))["images_seen"] == 40


def test_a_half_done_search_goes_on_under_the_new_name_of_its_dimension(study):
    repeat("searches/half")
    trials = pd.read_csv("searches/half/trials.csv").sort_values("trial")
    before = pd.read_csv("searches/finished/trials.csv").sort_values("trial")
    assert list(trials["state"]) == ["complete"] * 3
    assert list(trials["lr"]) == pytest.approx(list(before["rate"]))


@pytest.mark.parametrize(
    ("method", "config"),
    [
        ("gan", "runs/gan/config.toml"),
        ("gan", "runs/kaplan-gan/config.toml"),
        ("vae", "runs/kaplan-vae/config.toml"),
        ("enhancer", "runs/ote-gan/config.toml"),
        ("layers", "runs/layers/config.toml"),
        ("grader", "searches/finished/best.toml"),
    ],
)
def test_a_stored_config_gives_the_settings_of_its_run(study, method, config, capsys):
    run = "searches/finished/trials/0002" if "best" in config else Path(config).parent
    data = "sets/scans" if method == "layers" else "sets/photographs"
    hpc_retina.train(method, data=data, config=config, out=run)
    assert "Already finished" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["generated", "unscreened", "degraded", "enhanced"])
def test_the_same_command_gives_the_same_images(study, name):
    repeat(f"sets/{name}", "--out", "again")
    assert list(table_of(Path("again")).index) == list(table_of(Path("sets", name)).index)
    assert np.abs(images_of(Path("again")) - images_of(Path("sets", name))).max() <= 1


def test_a_stored_grader_leaves_out_the_same_patients(study):
    repeat("results/grading", "--out", "again")
    now, before = (json_of(Path(out, "metrics.json")) for out in ("again", "results/grading"))
    assert (now["images"], now["left_out"]) == (before["images"], before["left_out"]) == (2, 30)


def test_a_stored_layer_model_segments(study):
    repeat("sets/segmentation", "--out", "again", "--where", "split=val,test")
    now, before = (
        VolumeSet(Path(out), {"split": ["val", "test"]}) for out in ("again", "sets/segmentation")
    )
    assert list(now.table["seen_by_model"]) == list(before.table["seen_by_model"])
    assert now.volume(0).boundaries.shape == before.volume(0).boundaries.shape


@pytest.mark.parametrize("name", ["photographs", "scans"])
def test_a_lost_shard_is_rebuilt_as_it_was(study, name):
    before = checksums(f"sets/{name}/shards")
    Path(f"sets/{name}/shards/00000.h5").unlink()
    repeat(f"sets/{name}")
    assert checksums(f"sets/{name}/shards") == before


def test_other_photographs_under_the_stored_names_are_refused(study, capsys):
    files = sorted(Path("sources/photographs").glob("*.jpg"))
    for seed, file in enumerate(files, 100):
        jpeg = encoded(eye(seed, 64), "JPEG", quality=60)
        file.write_bytes(jpeg.ljust(file.stat().st_size, b"\0"))
    assert main(commands()["sets/photographs"]) == 1
    assert "same name and size as before, but other content" in capsys.readouterr().err


def test_appending_keeps_every_id_split_and_shard(study):
    table, shards = table_of(Path("sets/photographs")), checksums("sets/photographs/shards")
    write_files(Path("sources/photographs"), {"phantom003_left_2.png": encoded(eye(99))})
    repeat("sets/photographs")
    longer = table_of(Path("sets/photographs"))
    assert longer.iloc[:-1].equals(table)
    assert longer["split"].iloc[-1] == table.loc["phantom003_left", "split"]
    assert checksums("sets/photographs/shards").items() > shards.items()
    hpc_retina.verify("sets/photographs")
