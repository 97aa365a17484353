"""`compare` on the results of every task, checked against calculations that share no code."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import cohen_kappa_score
from support import compile_latex, encoded, eye, json_of, table_of, write_files

import hpc_retina
from hpc_retina import UserError, compare
from hpc_retina.store.formats import write_versioned
from hpc_retina.store.origins import Origin
from hpc_retina.store.tables import write_csv
from hpc_retina.tasks.comparison.results import Result
from hpc_retina.tasks.comparison.rows import folder_labels, make_rows
from hpc_retina.tasks.comparison.tables import escape_latex

HOSTILE = r"""=1+1 <b>&\input{x}%_$^~#[λ]é"'"""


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


def test_folds_are_pooled_for_each_seed_and_averaged_where_they_share_images(tmp_path):
    scores = np.random.default_rng(0).normal(size=(2, 30))
    table = [pd.DataFrame(eyes(values)) for values in scores]
    parts = {"1/3": slice(0, 4), "2/3": slice(4, 14), "3/3": slice(14, 30)}
    folders = [
        write_result(tmp_path / f"cv/s{seed}f{fold[0]}", table[seed][rows], seed, fold=fold)
        for seed in (0, 1)
        for fold, rows in parts.items()
    ]
    both = cells(compare(folders, out=tmp_path / "both")).loc["cv", "score"]
    assert [both["value"], both["sd"]] == pytest.approx([scores.mean(), scores.mean(1).std(ddof=1)])
    one = cells(compare(folders[:3], out=tmp_path / "one")).loc["cv/s0", "score"]
    by_fold = [scores[0, rows].mean() for rows in parts.values()]
    assert [one["value"], one["sd"]] == pytest.approx([scores[0].mean(), np.std(by_fold, ddof=1)])
    assert "only 2 of its 3" in (compare(folders[:2], out=tmp_path / "a") / "table.tex").read_text()
    with pytest.raises(UserError, match="different numbers of seeds"):
        compare(folders[:4], out=tmp_path / "refused")
    on_test = [write_result(tmp_path / f"t{n}", table[n], fold=f"{n + 1}/2") for n in (0, 1)]
    averaged = cells(compare(on_test, out=tmp_path / "test")).loc["t", "score"]
    assert (averaged["images"], averaged["sd"]) == (30, pytest.approx(both["sd"]))


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        (eyes([1] * 4, patients=list("abcd")), {}, "differ in the patient of 4 ids"),
        ({**eyes([1] * 4), "id": list("abcd")}, {}, "no images that all of a, b"),
        (eyes([1] * 4), {"baseline": "c"}, "none of the table's rows"),
        (eyes([1] * 4), {"names": ["x"]}, "make 2 rows: a, b"),
        (eyes([1] * 4), {"measures": ["scor"]}, "Did you mean score"),
        (eyes([1] * 4), {"where": "split=test"}, "needs --data"),
    ],
)
def test_what_cannot_be_compared_is_refused_with_its_reason(rows, flags, cause, tmp_path):
    folders = [
        write_result(tmp_path / "a", eyes([0] * 4)),
        write_result(tmp_path / "b", rows, 0, "b"),
    ]
    with pytest.raises(UserError, match=cause):
        compare(folders, out=tmp_path / "table", **flags)
    assert not (tmp_path / "table").exists()


def test_a_table_can_be_renamed_and_gain_a_seed_but_not_lose_one(tmp_path):
    folders = [write_result(tmp_path / f"a{n}", eyes([n] * 4), seed=n) for n in range(3)]
    out = compare(folders[:2], out=tmp_path / "table")
    assert cells(compare(folders, names="Ours", out=out))["value"].to_dict() == {
        ("Ours", "score"): 1
    }
    with pytest.raises(UserError, match="made in another way"):
        compare(folders[1:], out=out)
    with pytest.raises(UserError, match="given twice"):
        compare([*folders, folders[0]], out=out)


@pytest.mark.parametrize(
    ("rows", "names"),
    [
        (["ours-seed0 ours-seed1", "ote-gan-seed0 ote-gan-seed1"], ["ours", "ote-gan"]),
        (["s1/lr1/grades s2/lr1/grades", "s1/lr2/grades s2/lr2/grades"], ["lr1", "lr2"]),
        (["unet/0 unet/1", "other"], ["unet", "other"]),
        (["cv/fold1 cv/fold2"], ["cv"]),
        (["a1 a2", "a3 a4"], ["a1", "a3"]),
    ],
)
def test_rows_are_named_by_what_their_folders_share(rows, names):
    results = [
        Result(Path("/study", folder), "", Origin(row, [seed]), {})
        for row in rows
        for seed, folder in enumerate(row.split())
    ]
    labels = folder_labels([result.folder for result in results])
    assert [row.name for row in make_rows(results, labels, [])[1]] == names


@given(st.text(r"\{}$&#^_%~[]*` ab" + "\n"))
def test_escaped_text_holds_nothing_that_latex_would_act_on(text):
    harmless = r"\\text(backslash|asciitilde|asciicircum)\{\}|\\[#$%&_{}]|\{[][*`]\}|[ab ]"
    assert not re.sub(harmless, "", escape_latex(text))


def test_a_user_s_names_stay_text_and_the_latex_compiles_alone_and_in_a_paper(tmp_path):
    folders = [write_result(tmp_path / f"{n}", eyes([n] * 12), method=n) for n in range(2)]
    out = compare(folders, names=[HOSTILE, "[b]"], out=tmp_path / "table")
    assert list(pd.read_csv(out / "table.csv")["name"]) == [f"'{HOSTILE}", "[b]"]
    assert "=1+1 &lt;b&gt;&amp;" in (out / "report.html").read_text()
    if not shutil.which("pdflatex"):
        pytest.skip("the rest needs pdflatex, from texlive-latex-base")
    compile_latex(out / "table.tex", tmp_path)
    paper = r"\documentclass{article}\begin{document}\input{table/table}Text.\end{document}"
    compile_latex(write_files(tmp_path, {"main.tex": paper}) / "main.tex", tmp_path)


def test_a_cross_validation_scores_each_patient_once_and_no_test_patient(data, tmp_path):
    options = {"data": data, "preset": "smoke", "images": 256, "validations": 1}
    runs = [
        hpc_retina.train("grader", fold=f"{k}/2", out=tmp_path / f"cv/fold{k}", **options)
        for k in (1, 2)
    ]
    out = compare(runs, data=data, out=tmp_path / "table")
    table, predicted = table_of(data).query("split != 'test'"), []
    for run, result in zip(runs, sorted(out.glob("results/*")), strict=True):
        held_out = table[
            ~table["patient"].isin(json_of(run / "patient_data/seen.json")["patients"])
        ]
        assert json_of(result / "metrics.json")["images"] == len(held_out)
        predicted.append(pd.read_csv(result / "grades.csv", index_col="id").loc[held_out.index])
    pooled = pd.concat(predicted)["predicted"]
    assert sorted(pooled.index) == sorted(table.index)
    cell = cells(out).loc["cv", "kappa"]
    assert (cell["images"], cell["sd_over"]) == (72, 2)
    assert cell["value"] == pytest.approx(cohen_kappa_score(table["quality"], pooled[table.index]))
    on_test = hpc_retina.grade(runs[0], data=data, where="split=test", out=tmp_path / "test")
    assert json_of(on_test / "metrics.json")["images"] == 8
    with pytest.raises(UserError, match=r"a grading, and .* is a run"):
        compare([on_test, runs[0]], out=tmp_path / "refused")


def test_the_table_says_that_a_grader_predicts_a_single_class(trained, data, tmp_path, capsys):
    run = trained("grader", images=16, lr=1e-9)
    capsys.readouterr()
    out = compare(run, names="idle", data=data, where="split=test", out=tmp_path)
    (grades,) = out.glob("results/*/grades.csv")
    assert pd.read_csv(grades)["predicted"].nunique() == 1
    assert "idle predicts a single class." in (out / "table.tex").read_text()
    assert "grades.csv" not in capsys.readouterr().out  # each run's summary would bury the table


def test_runs_show_their_curves_and_the_settings_that_differ(trained, data, tmp_path):
    other = hpc_retina.train("grader", data=data, preset="smoke", images=16, out=tmp_path / "short")
    runs = [trained("grader"), other]
    out = compare(runs, names=["long", "$x$"], out=tmp_path / "table")
    long, short = (json_of(run / "run.json")["validation"]["auroc"] for run in runs)
    assert cells(out)["difference"]["$x$", "auroc"] == pytest.approx(short - long)
    page = (out / "report.html").read_text()
    assert re.search(r"<th>images</th><td>512</td><td>16</td>", page)
    assert "<th>lr</th>" not in page
    assert (out / "curves.pdf").exists()
    with pytest.raises(UserError, match="no measure that all"):
        compare([other, trained("layers")], out=tmp_path / "refused")
    with pytest.raises(UserError, match="not applied to a set"):
        compare(trained("gan"), data=data, out=tmp_path / "refused")


def test_a_segmenter_s_row_repeats_its_own_assessment(trained, marked, tmp_path):
    out = compare(trained("segmenter"), names="a", data=marked, where="split=test", out=tmp_path)
    (result,) = out.glob("results/*/metrics.json")
    for name, estimate in json_of(result)["masks"]["vessels"]["scores"].items():
        cell = cells(out).loc["a", f"vessels_{name}"][["value", "low", "high"]]
        assert cell.to_dict() == pytest.approx(estimate)


def test_a_layer_model_s_row_repeats_its_own_assessment(trained, scans, tmp_path):
    out = compare(trained("layers"), names="a", data=scans, where="split=test", out=tmp_path)
    (result,) = out.glob("results/*/metrics.json")
    (errors,) = json_of(result)["errors"].values()
    expected = errors["boundaries"]["all"]["unsigned_px"]["value"]
    assert cells(out)["value"]["a", "unsigned_px"] == pytest.approx(expected, abs=1e-4)


def test_synthetic_sets_of_two_seeds_share_a_row_beside_the_real_floor(trained, data, tmp_path):
    options = {"count": 12, "screen": False}
    sets = [
        hpc_retina.generate(trained("gan"), seed=n, out=tmp_path / f"gan-seed{n}", **options)
        for n in (0, 1)
    ]
    files = write_files(tmp_path / "in", {f"{n}.png": encoded(eye(n)) for n in range(100, 113)})
    real = hpc_retina.ingest(files, size=32, out=tmp_path / "real")
    result = hpc_retina.assess(sets, reference=real, features=False, out=tmp_path / "result")
    figures = json_of(result / "metrics.json")["figures"]
    values = {name: one["mean_distance"]["value"] for name, one in figures.items()}
    cell = cells(compare(result, out=tmp_path / "table")).loc["gan", "mean_distance"]
    mean = (values["gan-seed0"] + values["gan-seed1"]) / 2
    assert [cell["value"], cell["difference"]] == pytest.approx([mean, mean - values["real"]])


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
