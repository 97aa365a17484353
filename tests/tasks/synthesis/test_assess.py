import base64
import io
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage
from support import altered_set, json_of, planted, shuffled, table_of

from hpc_retina import UserError, assess, generate, ingest
from hpc_retina.cli.demo import write_phantoms
from hpc_retina.store import pretrained
from hpc_retina.store.sets import ImageSet


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The 40 patients that the runs are trained on, and 50 more."""
    labels = write_phantoms(tmp_path_factory.mktemp("more"), 90)
    return ingest(labels.parent, labels=labels, size=64, shard_size=50, out=labels.parent / "set")


@pytest.fixture(scope="module")
def drawn(trained, tmp_path_factory):
    return generate(trained("gan"), count=40, shard_size=16, out=tmp_path_factory.mktemp("drawn"))


def test_the_measures_can_fail(real, backbone, tmp_path):
    rng, first = np.random.default_rng(0), ImageSet(real).image(1)
    changes = {
        "same": lambda image: image,
        "blurred": lambda image: ndimage.gaussian_filter(image, (2, 2, 0)),
        "shuffled": lambda image: shuffled(image, rng),
        "collapsed": lambda image: first,
        "copied": lambda image: planted(image, rng),
    }
    sets = [
        altered_set(
            real, change, tmp_path / name, {"split": ["train" if name == "copied" else "val"]}
        )
        for name, change in changes.items()
    ]
    out = assess(sets, reference=real, backbone=str(backbone[0]), sample=30, out=tmp_path / "out")
    metrics = json_of(out / "metrics.json")
    value = {
        n: {k: v["value"] for k, v in figures.items()} for n, figures in metrics["figures"].items()
    }
    # Random weights see colour alone; benchmarks/figures.sh tries the real ones on all three.
    assert value["collapsed"]["frechet_distance"] > 1.5 * value["same"]["frechet_distance"]
    assert value["collapsed"]["recall"] == 0 < 0.7 < value["same"]["recall"]
    assert value["shuffled"]["branch_length"] < value["same"]["branch_length"] / 10
    assert value["blurred"]["branch_length"] < value["same"]["branch_length"] / 2
    assert value["shuffled"]["mean_distance"] == pytest.approx(
        value["same"]["mean_distance"], abs=2e-3
    )
    assert metrics["copies"]["copied"]["flagged"] > 0.9 * metrics["images"]["copied"]
    assert metrics["copies"]["same"]["flagged"] <= 1
    assert metrics["images"]["real"] == (table_of(real)["split"] == "test").sum()


def test_the_report_can_go_to_a_reviewer_and_the_pairs_stay_apart(real, drawn, backbone, tmp_path):
    out = assess(drawn, reference=real, backbone=str(backbone[0]), out=tmp_path)
    metrics, table = json_of(out / "metrics.json"), table_of(real)
    seen = (table["patient"] < "phantom040") & (table["split"] != "test")
    assert metrics["images"] == {drawn.name: 40, "real": (~seen).sum()}
    assert (metrics["sample_size"], metrics["size"]) == (40, 32)
    assert len(pd.read_csv(out / "images.csv")) == 40 + (~seen).sum()
    for name in ("report.html", "metrics.json", "images.csv"):
        assert "phantom0" not in (out / name).read_text()
    page = (out / "report.html").read_text()
    grid = Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]+)', page)[1])))
    assert (np.asarray(grid)[1:33, 1:33] == ImageSet(drawn).image(0)).all()
    assert page.count("<img") == 1 + len(list(out.glob("*.pdf"))) == 5
    assert "phantom0" in (out / "patient_data/closest_pairs.html").read_text()


def test_features_are_cached_and_workers_change_nothing(
    real, drawn, backbone, tmp_path, monkeypatch
):
    options = {
        "reference": real,
        "backbone": str(backbone[0]),
        "sample": 20,
        "cache": tmp_path / "c",
    }
    first = json_of(assess(drawn, workers=2, out=tmp_path / "a", **options) / "metrics.json")
    monkeypatch.setattr("hpc_retina.nn.dinov2.features", None)
    assert json_of(assess(drawn, out=tmp_path / "b", **options) / "metrics.json") == first
    assert first["sample_size"] <= 10


def test_without_weights_the_rest_runs_and_the_report_says_so(real, drawn, tmp_path, monkeypatch):
    def offline(name):
        raise pretrained.Unreachable(f"{name} could not be downloaded.")

    monkeypatch.setattr(pretrained, "fetch", offline)
    out = assess(drawn, reference=real, out=tmp_path)
    assert "need DINOv2" in (out / "report.html").read_text()
    figures = json_of(out / "metrics.json")["figures"]["real"]
    assert "kid" not in figures
    assert figures["branch_length"]["value"] > 0


def test_a_set_moved_from_its_run_falls_back_on_test_patients(real, drawn, trained, tmp_path):
    moved = shutil.copytree(drawn, tmp_path / "far" / "away")
    options = {"reference": real, "features": False, "where": "quality=good"}
    alone = json_of(assess(moved, out=tmp_path / "a", **options) / "metrics.json")
    found = json_of(
        assess(moved, runs=trained("gan"), out=tmp_path / "b", **options) / "metrics.json"
    )
    assert alone["images"]["real"] == len(table_of(real).query("quality == 0 and split == 'test'"))
    assert found["images"]["real"] > alone["images"]["real"]
    with pytest.raises(UserError, match="generated none of these sets"):
        assess(moved, runs=trained("vae"), out=tmp_path / "c", **options)


def test_too_few_unseen_patients_are_refused(data, drawn, tmp_path):
    with pytest.raises(UserError, match="Too few images"):
        assess(drawn, reference=data, features=False, out=tmp_path)


def test_the_reference_keeps_the_trainings_filter_beside_the_users(real, trained, tmp_path):
    drawn = generate(trained("gan", where="quality=good"), count=12, out=tmp_path / "drawn")
    out = assess(drawn, reference=real, features=False, where="split=test", out=tmp_path / "out")
    expected = table_of(real).query("quality == 0 and split == 'test'")
    assert json_of(out / "metrics.json")["images"]["real"] == len(expected)


def test_each_class_is_compared_with_the_real_images_of_that_class(real, trained, tmp_path):
    run = trained("gan", condition="quality")
    drawn = generate(run, count=41, mix={"good": 40, "reject": 1}, out=tmp_path / "drawn")
    options = {"reference": real, "features": False}
    both = assess(drawn, **options, out=tmp_path / "both")
    good = assess(drawn, **options, where="quality=good", out=tmp_path / "good")
    classes = json_of(both / "metrics.json")["classes"]["quality"]
    assert classes["good"]["figures"] == json_of(good / "metrics.json")["figures"]
    assert classes["reject"] is None and "Too few real" in (both / "report.html").read_text()


def test_large_images_are_measured_by_the_built_in_segmenter(photographs, tmp_path):
    files = sorted(photographs.glob("*_left.jpg"))[:20]
    real = ingest(files, size=256, out=tmp_path / "real")
    rows = {"id": [f"phantom{patient:03}_left" for patient in range(6)]}
    flat = altered_set(real, lambda image: 0 * image + 100, tmp_path / "flat", rows)
    out = assess(flat, reference=real, features=False, other_cohort=True, out=tmp_path / "out")
    metrics = json_of(out / "metrics.json")
    assert metrics["vessels"]["method"] == "builtin:vessels"
    figures = metrics["figures"]
    assert (
        figures["flat"]["branch_length"]["value"] < figures["real"]["branch_length"]["value"] / 10
    )
    density = pd.read_csv(out / "images.csv").groupby("set")["vessel_density"]
    gap = (density.mean()["flat"] - density.mean()["real"]) / density.std()["real"]
    assert metrics["vessels"]["gaps"]["flat"]["vessel_density"] == pytest.approx(gap, rel=1e-3)
    assert 1 < figures["real"]["fractal_dimension"]["value"] < 2
