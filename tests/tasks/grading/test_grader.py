import shutil
from importlib import resources
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFilter
from sklearn.metrics import accuracy_score, f1_score, precision_score, recall_score, roc_auc_score
from support import json_of, table_of, write_files

from hpc_retina import UserError, generate, grade, ingest, load_model, open_set, train
from hpc_retina.nn.dinov2 import Dinov2, published_shape
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.store.runs import Run
from hpc_retina.tasks.grading.faults import class_probabilities, sharpness, simulate_faults
from hpc_retina.tasks.grading.networks import ResNetGrader
from hpc_retina.tasks.grading.scores import Scores
from hpc_retina.training.presets import resolve_config


@pytest.mark.parametrize("grid", [3, 5])
def test_dinov2_agrees_with_transformers(grid, backbone):
    folder, theirs = backbone
    ours = Dinov2(*published_shape(folder), grid)
    ours.load_published(folder)
    images = torch.rand(2, 3, 14 * grid, 14 * grid)
    expected = theirs((images - ours.mean) / ours.std).last_hidden_state
    torch.testing.assert_close(ours.norm(ours(images)[-1]), expected, atol=1e-4, rtol=0)


def test_the_resnet_preset_is_resnet_50_with_attention():
    config = resolve_config("grader", "resnet50", None, {})
    model = ResNetGrader(256, "x", range(1000), config.width, config.blocks)
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    attention = [size for name, size in sizes.items() if name.endswith("5.conv.weight")]
    assert len(attention) == 16
    assert sum(size for name, size in sizes.items() if ".5.conv." not in name) == 25_557_032


@pytest.mark.parametrize("tuned_blocks", [0, 1])
def test_a_pretrained_grader_resumes_and_then_needs_no_backbone(
    tuned_blocks, backbone, data, tmp_path
):
    folder = shutil.copytree(backbone[0], tmp_path / "backbone")
    options = {"data": data, "batch_size": 8, "lr": 0.01, "tuned_blocks": tuned_blocks}
    run = train("grader", backbone=str(folder), images=400, out=tmp_path / "run", **options)
    moved = folder.rename(tmp_path / "moved")
    train("grader", backbone=str(moved), images=480, out=run, **options)
    published = Dinov2(*published_shape(moved), 2)
    published.load_published(moved)
    shutil.rmtree(moved)
    pairs = zip(load_model(run).backbone.blocks, published.blocks, strict=True)
    assert [not a.mix.weight.equal(b.mix.weight) for a, b in pairs] == [0, 0, 0, tuned_blocks]
    scores = json_of(grade(run, data=data, out=tmp_path / "grades") / "metrics.json")["scores"]
    assert scores["auroc"]["value"] > 0.8


def test_every_image_is_graded_and_only_unmet_patients_are_scored(data, trained, tmp_path):
    out = grade(trained("grader"), data=data, out=tmp_path)
    grades, table = pd.read_csv(out / "grades.csv", index_col="id"), table_of(data)
    assert list(grades.columns) == ["predicted", "p_good", "p_reject"]
    assert list(grades.index) == list(table.index)
    assert np.allclose(grades["p_good"] + grades["p_reject"], 1)
    assert (grades["predicted"] == np.where(grades["p_good"] > 0.5, 0, 2)).all()
    metrics, test = json_of(out / "metrics.json"), table["split"] == "test"
    assert (metrics["images"], metrics["left_out"]) == (test.sum(), (~test).sum())
    expected = accuracy_score(table["quality"][test], grades["predicted"][test])
    assert metrics["scores"]["accuracy"]["value"] == pytest.approx(expected)
    assert np.sum(metrics["confusion"]) == test.sum()
    assert (out / "confusion.pdf").read_bytes().startswith(b"%PDF")


def test_a_training_photograph_under_another_name_is_not_scored(
    photographs, data, trained, tmp_path
):
    table = table_of(data).query("quality == 0").groupby("split").head(3)
    files = {
        f"{n}.jpg": (photographs / name).read_bytes() for n, name in enumerate(table["source"])
    }
    files["labels.csv"] = "image,quality\n" + "".join(f"{name},0\n" for name in files)
    folder = write_files(tmp_path / "in", files)
    renamed = ingest(folder, labels=folder / "labels.csv", size=32, out=tmp_path / "set")
    metrics = json_of(grade(trained("grader"), data=renamed, out=tmp_path / "out") / "metrics.json")
    assert (metrics["images"], metrics["left_out"]) == (3, 6)
    assert metrics["scores"]["auroc"]["value"] is None


def test_a_filtered_out_duplicate_still_gives_its_patient_away(
    photographs, data, trained, tmp_path
):
    table = table_of(data)
    fitted, (first, *others) = (table.query(f"split == '{s}'")["source"] for s in ("train", "test"))
    sources = {"a_left": fitted.iloc[0], "a_right": first}
    sources |= {f"p{n}_right": name for n, name in enumerate(others)}
    files = {f"{name}.jpg": (photographs / source).read_bytes() for name, source in sources.items()}
    files["labels.csv"] = "image,quality\n" + "".join(f"{n},0\n" for n in sources if n != "a_left")
    folder = write_files(tmp_path / "in", files)
    renamed = ingest(
        folder, labels=folder / "labels.csv", size=32, shard_size=1, out=tmp_path / "s"
    )
    for name, where in (("unlabelled", ""), ("filtered", "quality=good")):
        out = grade(trained("grader"), data=renamed, where=where, out=tmp_path / name)
        assert json_of(out / "metrics.json")["left_out"] == 1


def test_words_can_be_the_target_and_laterality_is_not_mirrored(
    data, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr("hpc_retina.tasks.grading.method.flip", None)
    out = grade(trained("grader", target="Laterality"), data=data, out=tmp_path)
    assert set(pd.read_csv(out / "grades.csv")["predicted"]) <= {"left", "right"}
    assert "quadratic_kappa" not in json_of(out / "metrics.json")["scores"]


def test_without_labels_or_the_runs_patients_there_are_grades_but_no_scores(
    photographs, data, trained, tmp_path
):
    unlabelled = ingest(photographs, size=48, out=tmp_path / "set")
    out = grade(trained("grader"), data=unlabelled, out=tmp_path / "a")
    assert len(pd.read_csv(out / "grades.csv")) == 80
    assert not (out / "metrics.json").exists()
    shared = shutil.copytree(trained("grader"), tmp_path / "shared")
    shutil.rmtree(shared / "patient_data")
    assert json_of(grade(shared, data=data, out=tmp_path / "b") / "metrics.json")["scores"] == {}


def test_images_smaller_than_the_graders_are_refused(photographs, trained, tmp_path):
    small = ingest(photographs, size=16, out=tmp_path / "set")
    with pytest.raises(UserError, match="trained at 32 px"):
        grade(trained("grader"), data=small, out=tmp_path / "out")


def test_a_grader_of_synthetic_images_inherits_their_generators_patients(data, trained, tmp_path):
    drawn = generate(trained("gan", condition="quality"), count=40, out=tmp_path / "drawn")
    orphan = shutil.copytree(drawn, tmp_path / "far" / "away")
    for number, (source, told) in enumerate([(drawn, False), (orphan, True)]):
        run = train("grader", data=source, preset="smoke", images=32, out=tmp_path / f"run{number}")
        metrics = json_of(grade(run, data=data, out=tmp_path / f"out{number}") / "metrics.json")
        assert metrics["images"] == (table_of(data)["split"] == "test").sum()
        assert any("only the test split" in note for note in metrics["notes"]) == told


def test_files_a_set_and_the_model_give_one_answer(photographs, data, trained, tmp_path):
    run = trained("grader")
    by_set = pd.read_csv(grade(run, data=data, out=tmp_path / "set") / "grades.csv")
    out = grade(run, files=photographs, out=tmp_path / "files")
    by_file = pd.read_csv(out / "grades.csv")
    assert list(by_file["source"]) == [f"{name}.jpg" for name in by_set["id"]]
    assert np.allclose(by_file["p_reject"], by_set["p_reject"], atol=1e-5)
    rejects = by_file.query("predicted_name == 'reject'")["source"]
    page = (out / "report.html").read_text()
    assert len(rejects) and all(f"<li>{name} (" in page for name in rejects)
    assert page.count("data:image/jpeg") == min(12, len(rejects)) + min(12, 80 - len(rejects))
    model, path = load_model(run), photographs / by_file["source"][0]
    for picture in (path, Image.open(path), np.asarray(Image.open(path))):
        assert model.grade(picture)["reject"] == pytest.approx(by_file["p_reject"][0], abs=1e-5)
    with pytest.raises(UserError, match="must be uint8"):
        model.probabilities([np.full((32, 32, 3), 200.0)])


def test_predictions_serve_as_filters_and_labels_but_never_as_the_truth(data, trained, tmp_path):
    graded = grade(trained("grader"), data=data, save_set=True, out=tmp_path / "graded")
    table, grades = table_of(graded), pd.read_csv(graded / "grades.csv", index_col="id")
    assert table["quality"].equals(table_of(data)["quality"])
    assert list(table["predicted_quality"]) == list(grades["predicted"])
    good = open_set(graded, "predicted_quality=good")
    assert len(good) == (table["predicted_quality_p_good"] > 0.5).sum() > 0
    options = {"target": "predicted_quality", "preset": "smoke", "images": 32}
    student = train("grader", data=graded, out=tmp_path / "student", **options)
    metrics = json_of(grade(student, data=graded, out=tmp_path / "scores") / "metrics.json")
    assert metrics["target"] == "quality"
    rejects = len(table.query("split == 'test' and quality == 2"))
    assert metrics["by_class"]["reject"]["images"] == rejects


def test_each_class_and_referable_dr_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(5, size=60)
    odds = rng.dirichlet(np.ones(5), 60) + 0.2 * np.eye(5)[labels]
    odds /= odds.sum(axis=1, keepdims=True)
    model = ResNetGrader(32, "dr_grade", range(5), 4, [1])
    seen = SimpleNamespace(among=lambda rows: np.zeros(60, bool), notes=lambda rows: [])

    def metrics_of(odds):
        rows = pd.DataFrame(odds).add_prefix("p_").assign(id="a", label=labels, patient="a")
        return Scores(model, rows, seen).metrics

    metrics, called = metrics_of(odds), odds.argmax(axis=1)
    for figures, classes in [(metrics["referable"], [2, 3, 4]), (metrics["by_class"]["1"], [1])]:
        truth, said = np.isin(labels, classes), np.isin(called, classes)
        assert {name: one["value"] for name, one in figures["scores"].items()} == pytest.approx(
            {
                "sensitivity": recall_score(truth, said),
                "specificity": recall_score(~truth, ~said),
                "precision": precision_score(truth, said),
                "f1": f1_score(truth, said),
                "auroc": roc_auc_score(truth, odds[:, classes].sum(axis=1)),
            }
        )
    assert "single class" not in " ".join(metrics["notes"])
    assert "single class" in " ".join(metrics_of(np.eye(5)[[0] * 60])["notes"])


def test_simulated_faults_need_no_labels_and_depend_only_on_each_images_seed(photographs, tmp_path):
    unlabelled = ingest(photographs, size=32, out=tmp_path / "set")
    options = {"preset": "faults", "size": 32, "images": 64, "validations": 1}
    run = train("grader", data=unlabelled, out=tmp_path / "run", **options)
    assert load_model(run).class_names == ["good", "usable", "reject"]
    eye = phantom(0, 64, "left")
    images = np.repeat(eye.image.transpose(2, 0, 1)[None], 90, axis=0)
    fields = np.repeat(eye.fov[None, None], 90, axis=0)
    degraded, severities = simulate_faults(images, fields, [*map(np.random.default_rng, range(90))])
    alone, severity = simulate_faults(images[:1], fields[:1], [np.random.default_rng(7)])
    assert (
        severity == pytest.approx(severities[7])
        and np.abs(alone[0].astype(int) - degraded[7]).max() <= 1
    )
    labels = class_probabilities(severities).argmax(axis=1)
    detail = sharpness(degraded, degraded.any(axis=1, keepdims=True))
    assert np.median(detail[labels == 0]) > np.median(detail[labels == 2])


def test_the_built_in_grader_tells_a_real_photograph_from_its_dark_and_blurred_copies():
    model = load_model("builtin:quality")
    with Image.open(resources.files("skimage.data") / "retina.jpg") as photograph:
        sharp = photograph.resize((400, 400))
    dark, blurred = (
        sharp.point(lambda level: level // 8),
        sharp.filter(ImageFilter.GaussianBlur(8)),
    )
    grades = [model.grade(picture) for picture in (sharp, dark, blurred)]
    assert [max(odds, key=odds.get) for odds in grades] == ["good", "reject", "reject"]


def test_a_student_inherits_its_teachers_patients(data, trained, tmp_path):
    teacher, few = trained("grader"), {"patient": [f"phantom{n:03}" for n in range(6)]}
    graded = grade(teacher, data=data, where=few, save_set=True, out=tmp_path / "graded")
    student = train("vae", data=graded, preset="smoke", images=16, out=tmp_path / "student")
    assert set(Run(student).seen.patients) >= set(Run(teacher).seen.patients) > {"phantom000"}
