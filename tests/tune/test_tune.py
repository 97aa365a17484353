import shutil
import tomllib

import h5py
import pandas as pd
import psutil
import pytest
import torch
from support import ROOT, cli, has_progress, json_of, start, wait_for, write_files

from hpc_retina import UserError, compare, generate, ingest, train, tune
from hpc_retina.store.sets import ImageSet
from hpc_retina.store.trials import Trial, count_ended, trial_folder
from hpc_retina.tasks.synthesis.vae import Vae
from hpc_retina.tune.trial import admit

VAE = """
method = "vae"
preset = "smoke"
objective = "distance"
search = "grid"
settings = { images = 16 }
"""


def trials_of(out):
    return pd.read_csv(out / "trials.csv").drop(columns="hosts")


def space_file(folder, text):
    return write_files(folder, {"space.toml": text}) / "space.toml"


@pytest.fixture(scope="module")
def searched(data, tmp_path_factory):
    return tune("smoke", data=data, out=tmp_path_factory.mktemp("search") / """it's <b> $x""")


@pytest.mark.parametrize("file", sorted(ROOT.glob("tune_spaces/*.toml")), ids=lambda p: p.stem)
def test_every_shipped_space_runs(file, data_for, backbone, tmp_path):
    space = tomllib.loads(file.read_text())
    options = {"backbone": str(backbone[0])} if space.get("objective") == "kid" else {}
    options |= {"preset": "smoke", "images": 8, "trials": 2 + len(space.get("baselines", ()))}
    trials = trials_of(tune(file.stem, data=data_for(space["method"]), out=tmp_path, **options))
    assert len(trials) == options["trials"]
    assert set(trials["state"]) <= {"complete", "stopped"}
    assert trials["last_objective"].nunique() == len(trials)


def test_the_winner_is_the_best_full_length_trial_and_train_repeats_it(searched, data, tmp_path):
    trials, best = trials_of(searched), json_of(searched / "search.json")["best"]
    assert trials["name"][0] == "base"
    assert set(trials["state"]) == {"complete", "stopped"}
    assert list(trials["objective"].notna()) == list(trials["images_seen"] == 128)
    assert (best["trial"], best["objective"]) == (
        trials["objective"].idxmax(),
        pytest.approx(trials["objective"].max(), rel=1e-12),
    )
    run = json_of(
        train("enhancer", data=data, config=searched / "best.toml", out=tmp_path) / "run.json"
    )
    assert run["validation"]["restoration_db"] == best["objective"]
    winner = trial_folder(searched, best["trial"])
    assert json_of(winner / "run.json")["model_sha256"] == run["model_sha256"]
    assert list(searched.glob("trials/*/checkpoints")) == [winner / "checkpoints"]


def test_every_complete_trial_is_a_run_that_can_be_used_and_compared(data, tmp_path):
    space = space_file(tmp_path, VAE + "space = { lr = [0.02] }")
    search = tune(space, data=data, out=tmp_path / "search")
    folders = [trial_folder(search, number) for number in (0, 1)]
    (loser,) = [folder for folder in folders if not (folder / "checkpoints").exists()]
    assert len(ImageSet(generate(loser, count=2, out=tmp_path / "set")).table) == 2
    first, second = (folder / "patient_data/screen.safetensors" for folder in folders)
    assert first.samefile(second)
    table = pd.read_csv(compare(search, out=tmp_path / "table") / "table.csv")
    objectives = table["value"][table["measure"] == "distance"]
    assert list(objectives) == pytest.approx(list(trials_of(search)["objective"]))


def test_the_report_has_its_figures_and_keeps_text_as_text(searched):
    page = (searched / "report.html").read_text()
    assert "<b>" not in page
    assert page.count("data:image/png") >= 6
    assert {file.stem for file in searched.glob("*.pdf")} == {
        "settings",
        "curves",
        "importance",
        "pareto",
    }


def test_a_killed_moved_and_extended_search_equals_a_straight_one(searched, data, tmp_path):
    words = ["tune", "smoke", "--data", data, "--checkpoint-minutes", 0.001, "--trials", 4]
    with start(*words, "--out", tmp_path / "a") as process:
        wait_for(lambda: has_progress(trial_folder(tmp_path / "a", 1)) or process.poll())
        process.kill()
    assert count_ended(tmp_path / "a") == 1
    out = (tmp_path / "a").rename(tmp_path / "b")
    tune("smoke", data=data, trials=4, out=out)
    tune("smoke", data=data, trials=6, out=out)
    pd.testing.assert_frame_equal(trials_of(out), trials_of(searched))
    with pytest.raises(UserError, match="trials was 6 and is now 5"):
        tune("smoke", data=data, trials=5, out=out)
    with pytest.raises(UserError, match="images was 128 and is now 64"):
        tune("smoke", data=data, images=64, out=out)


def test_no_test_image_is_read(data, tmp_path, monkeypatch):
    read, splits = ImageSet.image, []

    def noting(images, position):
        splits.append(images.table["split"][position])
        return read(images, position)

    monkeypatch.setattr(ImageSet, "image", noting)
    tune(space_file(tmp_path, VAE + "space = { width = [2] }"), data=data, out=tmp_path / "out")
    assert set(splits) == {"train", "val"}


def test_trials_that_diverge_or_run_out_of_memory_fail_alone(data, tmp_path, monkeypatch):
    step = Vae.step

    def greedy(method, *arguments):
        torch.empty(2**55 if method.config.lr == 0.002 else 1)
        return step(method, *arguments)

    monkeypatch.setattr(Vae, "step", greedy)
    space = space_file(tmp_path, VAE + "space = { lr = [1e9, 0.002, 0.001] }")
    trials = trials_of(tune(space, data=data, out=tmp_path / "out"))
    assert list(trials["state"]) == ["complete", "failed", "failed", "complete"]
    assert "diverged" in trials["cause"][1]
    assert "out of memory" in trials["cause"][2]


def test_a_broken_gpu_stops_the_search_and_costs_no_trial_or_checkpoint(
    data, tmp_path, monkeypatch, capsys
):
    step = Vae.step

    def breaking(method, batch, at):
        if at.number:
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        return step(method, batch, at)

    space = space_file(tmp_path, VAE.replace("16", "16, validations = 1") + "space.width = [2]")
    options = {"data": data, "out": tmp_path / "out", "checkpoint_minutes": 1e-9}
    with monkeypatch.context() as patch:
        patch.setattr(Vae, "step", breaking)
        for _ in range(4):
            with pytest.raises(UserError, match=r"GPU on .* failed"):
                tune(space, **options)
    assert capsys.readouterr().out.count("Resuming at 8 images") == 3
    assert list(trials_of(tune(space, **options))["state"]) == ["complete"] * 2


def test_a_search_keeps_to_its_images_when_more_are_appended(photographs, tmp_path):
    files = sorted(photographs.glob("*.jpg"))
    own = ingest(files[:60], size=32, out=tmp_path / "set")
    space = space_file(tmp_path, VAE + "space.width = [2, 3]")
    straight = trials_of(tune(space, data=own, out=tmp_path / "straight"))
    tune(space, data=own, trials=1, out=tmp_path / "out")
    ingest(files, size=32, out=own)
    with pytest.raises(UserError, match="is not the same"):
        tune(space, data=own, trials=1, out=tmp_path / "out")
    pd.testing.assert_frame_equal(trials_of(tune(space, data=own, out=tmp_path / "out")), straight)
    assert "appended" in (tmp_path / "out/report.html").read_text()


def test_a_trial_that_is_killed_again_and_again_fails(tmp_path):
    trial = Trial(trial_folder(tmp_path, 0), {}, 64)
    assert [admit(trial) for _ in range(4)] == [True, True, True, False]
    assert "killed" in Trial.read(trial.folder).result.cause


def test_a_damaged_shard_stops_the_search_and_fails_no_trial(data, tmp_path):
    own = shutil.copytree(data, tmp_path / "set")
    with h5py.File(own / "shards/00000.h5") as file:
        offset = file["images"].id.get_chunk_info(0).byte_offset
    with (own / "shards/00000.h5").open("r+b") as file:
        file.seek(offset)
        file.write(b"rot")
    with pytest.raises(UserError, match="does not match its checksum"):
        tune("smoke", data=own, out=tmp_path / "out")
    assert not count_ended(tmp_path / "out")


def test_ray_tune_starts_a_killed_trial_again(searched, data, tmp_path):
    with start(
        "tune", "smoke", "--data", data, "--trials", 2, "--workers", 2, "--out", tmp_path
    ) as process:
        wait_for(lambda: list(tmp_path.glob("trials/*/metrics.jsonl")) or process.poll())
        for member in psutil.Process(process.pid).children(recursive=True):
            if member.name().startswith("ray::Implicit"):
                member.kill()
        assert process.wait() == 0, process.stdout.read()
    assert "died" in (tmp_path / "job/logs/ray.log").read_text()
    assert list(trials_of(tmp_path)["objective"]) == list(trials_of(searched)["objective"][:2])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--trial-workers", 2, "--workers", 3], "do not fit into 3 workers"),
        (["--trial-workers", 4, "--slurm", "cpu"], "the allocation has 2 CPUs"),
        (["--trial-workers", 2, "--slurm", "gpu"], "the allocation has 1 GPUs"),
        (["--where", "split=train"], "in the val split"),
    ],
)
def test_a_search_that_cannot_work_is_refused_at_once(flags, cause, data, tmp_path):
    words = ["tune", "smoke", "--data", data, "--out", tmp_path / "out", *flags]
    assert cause in cli(*words, succeeds=False)
    assert not (tmp_path / "out").exists()
