"""`compare` on the results of every task, checked against calculations that share no code."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score
from support import json_of, table_of

import hpc_retina
from hpc_retina import UserError, compare
from hpc_retina.store.formats import write_versioned
from hpc_retina.store.tables import write_csv

HOSTILE = r"=1+1 <b>&amp; \input{x} 50%_$^~# [λ] -- é"


def cells(out):
    return pd.read_csv(out / "table.csv").set_index(["name", "measure"])


def write_result(folder, rows, seed=0, method="a", fold=None):
    """The result of an assessment that `compare` has never heard of."""
    write_csv(folder / "images.csv", pd.DataFrame(rows))
    settings = {"method": method, "seed": seed, "fold": fold}
    recipe = {"command": "assess", "settings": settings, "inputs": {}}
    facts = {"kind": "sharpness", "means": {"score": 1}, "files": [], "recipe": recipe}
    write_versioned(folder / "metrics.json", "result", facts)
    return folder


def eyes(scores, patients=None):
    """Two eyes for each patient, with ids that a careless reader would take for numbers."""
    patients = patients or [f"{number // 2:03}" for number in range(len(scores))]
    return {"id": [f"{n:04}" for n in range(len(scores))], "patient": patients, "score": scores}


def test_paired_intervals_agree_with_scipy_s_bootstrap_of_patients(tmp_path):
    rng = np.random.default_rng(1)
    difficulty, effect = np.repeat(rng.normal(0, 5, 150), 2), np.repeat(rng.normal(0.3, 1, 150), 2)
    theirs = difficulty + rng.normal(0, 0.1, (2, 300))
    ours = difficulty + effect + rng.normal(0, 0.1, (3, 300))
    folders = [
        write_result(tmp_path / f"{name}-seed{seed}", eyes(scores[: 300 - 20 * seed]), seed, name)
        for name, runs in (("ours", ours), ("theirs", theirs))
        for seed, scores in enumerate(runs)
    ]
    out = compare(folders, baseline="theirs", out=tmp_path / "table")
    cell = cells(out).loc["ours", "score"]
    by_patient = (ours.mean(0) - theirs.mean(0))[:260].reshape(-1, 2).mean(1)
    expected = stats.bootstrap([by_patient], np.mean, method="percentile", random_state=2)
    low, high = expected.confidence_interval
    assert (cell["images"], cell["patients"], cell["sd_over"]) == (260, 130, 3)
    assert cell["value"] == pytest.approx(ours[:, :260].mean())
    assert cell["sd"] == pytest.approx(ours[:, :260].mean(1).std(ddof=1))
    assert cell["difference"] == pytest.approx(by_patient.mean())
    # Resampling eyes would make the interval 29% shorter, and not pairing seven times as long.
    assert [cell["difference_low"], cell["difference_high"]] == pytest.approx(
        [low, high], abs=0.05 * (high - low)
    )
    assert "scored on them: 40 images" in (out / "report.html").read_text()


@pytest.fixture(scope="module")
def gradings(data, trained, tmp_path_factory):
    """Two seeds of a grader, and another grader."""
    folder = tmp_path_factory.mktemp("gradings")
    runs = {
        "long-seed0": trained("grader"),
        "long-seed1": trained("grader", seed=1),
        "short": trained("grader", images=48),
    }
    return [hpc_retina.grade(run, data=data, out=folder / name) for name, run in runs.items()]


def test_gradings_over_seeds_give_their_own_kappas_and_scikit_learn_s(gradings, data, tmp_path):
    cell = cells(compare(gradings, baseline=gradings[2], out=tmp_path)).loc["long", "kappa"]
    test = table_of(data).query("split == 'test'")
    predicted = [pd.read_csv(g / "grades.csv").set_index("id")["predicted"] for g in gradings]
    truth, predicted = test["quality"].to_numpy(), [p[test.index].to_numpy() for p in predicted]
    assert cell["value"] == pytest.approx(
        np.mean([json_of(g / "metrics.json")["scores"]["kappa"]["value"] for g in gradings[:2]])
    )
    assert cell["difference"] == pytest.approx(
        np.dot([0.5, 0.5, -1], [cohen_kappa_score(truth, p) for p in predicted])
    )


def test_unchanged_pixels_brought_in_with_like_score_a_change_of_exactly_zero(marked, tmp_path):
    degraded = hpc_retina.degrade(data=marked, where="split=test", out=tmp_path / "degraded")
    exported = hpc_retina.export(degraded, out=tmp_path / "export")
    same = hpc_retina.ingest(exported, like=degraded, out=tmp_path / "same")
    result = hpc_retina.assess(same, input=degraded, reference=marked, out=tmp_path / "tool")
    measures = json_of(result / "metrics.json")["measures"]
    changes = [m["gain_over_input"] for m in measures.values() if "gain_over_input" in m]
    assert len(changes) >= 5
    assert measures["psnr"]["gain_over_input"] == {"value": 0, "low": 0, "high": 0}
    for change in changes:  # fewer than five patients have lesions, which gives no interval
        assert (change["value"], change["low"] or 0, change["high"] or 0) == (0, 0, 0)
    assert measures["new_red_spots"]["enhanced"]["high"] == 0

    unpaired = hpc_retina.assess(same, input=degraded, out=tmp_path / "no reference")
    table = cells(compare(result, out=tmp_path / "table"))
    differences = table.loc["tool"].filter(like="difference").dropna(how="all")
    assert len(differences) == len(changes)
    assert (differences.fillna(0) == 0).all(axis=None)
    for name, version in (("CLAHE", "clahe"), ("Input", "input"), ("tool", "enhanced")):
        cell = table.loc[name, "psnr"][["value", "low", "high"]]
        assert cell.to_dict() == pytest.approx(measures["psnr"][version])
    with pytest.raises(UserError, match="differ in their --reference"):
        compare([result, unpaired], out=tmp_path / "refused")
    with pytest.raises(UserError, match="made by `degrade`, and holds no scores"):
        compare([result, degraded], out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
