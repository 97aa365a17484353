import shutil

import pandas as pd
import pytest
import torch
from support import json_of, table_of

import hpc_retina
from hpc_retina import UserError
from hpc_retina.cli.demo import write_phantoms
from hpc_retina.store.runs import SCREEN, Run
from hpc_retina.tasks.synthesis.memorisation import Screen


@pytest.fixture(scope="module")
def other_clinic(tmp_path_factory):
    """Twelve patients that the `data` fixture does not have."""
    folder = tmp_path_factory.mktemp("other")
    labels = write_phantoms(folder, 52)
    files = sorted(folder.glob("*.jpg"))[80:]
    return hpc_retina.ingest(files, labels=labels, size=32, out=tmp_path_factory.mktemp("set"))


def weights(run):
    return torch.cat([weight.flatten() for weight in hpc_retina.load_model(run).parameters()])


@pytest.mark.parametrize("method", ["gan", "vae", "enhancer", "grader", "layers"])
def test_fine_tuning_starts_from_the_parents_weights_and_settings(
    method, trained, data_for, tmp_path
):
    parent, rate = trained(method), "generator_lr" if method in ("gan", "enhancer") else "lr"
    options = {"data": data_for(method), "images": 16, "seed": 1, rate: 1e-9}
    run = hpc_retina.train(method, init=parent, out=tmp_path, **options)
    assert torch.allclose(weights(run), weights(parent), atol=1e-6)


@pytest.mark.parametrize(
    ("method", "parent", "expected"),
    [
        ("grader", "builtin:quality", {"simulate_faults": False}),
        ("enhancer", "builtin:enhancer", {"source": {"quality": ["reject"]}}),
    ],
)
def test_a_built_in_model_is_fine_tuned_on_the_users_labels(
    method, parent, expected, data, tmp_path
):
    run = hpc_retina.train(method, init=parent, data=data, size=32, images=6, out=tmp_path)
    assert expected.items() <= Run(run).manifest["recipe"]["settings"].items()


def test_a_fine_tuned_run_inherits_its_parents_patients_and_screen(trained, other_clinic, tmp_path):
    parent = trained("vae")
    run = hpc_retina.train("vae", init=parent, data=other_clinic, images=16, out=tmp_path)
    assert set(Run(run).seen.patients) > set(Run(parent).seen.patients)
    assert set(Run(run).seen.fingerprints) > set(Run(parent).seen.fingerprints)
    assert set(Screen.load(run / SCREEN).ids) > set(Screen.load(parent / SCREEN).ids)
    assert json_of(run / "run.json")["recipe"]["inputs"]["init"] == Run(parent).identity
    shutil.copytree(parent, moved := run / ".parent", ignore=shutil.ignore_patterns("checkpoints"))
    hpc_retina.train("vae", init=moved, data=other_clinic, images=16, out=run)
    with pytest.raises(UserError, match=r"input \(init\)"):
        hpc_retina.train("vae", preset="smoke", size=32, data=other_clinic, images=16, out=run)


def test_the_parents_training_patients_are_not_validated_on(trained, photographs, tmp_path):
    parent = trained("grader")
    table = pd.read_csv(photographs / "labels.csv").assign(split=["train"] * 40 + ["val"] * 40)
    table.to_csv(tmp_path / "labels.csv")
    resplit = hpc_retina.ingest(
        photographs, labels=tmp_path / "labels.csv", size=32, out=tmp_path / "set"
    )
    run = hpc_retina.train("grader", init=parent, data=resplit, images=16, out=tmp_path / "run")
    seen = table_of(resplit).query("split == 'val'")["patient"].isin(Run(parent).seen.patients)
    assert f"has seen their patient: {seen.sum()}." in " ".join(json_of(run / "run.json")["notes"])
    assert seen.sum() > 30


def test_a_parent_without_its_patient_data_gives_no_screen(trained, other_clinic, tmp_path):
    parent = shutil.copytree(trained("vae"), tmp_path / "shared")
    shutil.rmtree(parent / "patient_data")
    run = hpc_retina.train("vae", init=parent, data=other_clinic, images=16, out=tmp_path / "run")
    assert Run(run).seen.others
    with pytest.raises(UserError, match="--no-screen"):
        hpc_retina.generate(run, count=2, out=tmp_path / "set")


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [("gan", {}, "cannot start `train gan`"), ("vae", {"width": 6}, "another architecture")],
)
def test_an_unsuitable_parent_is_refused(method, options, cause, trained, data, tmp_path):
    with pytest.raises(UserError, match=cause):
        hpc_retina.train(method, init=trained("vae"), data=data, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
