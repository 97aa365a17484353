"""`train --fold`. tests/tasks/comparison scores and pools a whole cross-validation."""

import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import json_of, table_of

from hpc_retina import UserError, grade, train
from hpc_retina.metrics.fingerprints import DIGITS
from hpc_retina.store.volumes import VolumeSet
from hpc_retina.training.folds import HeldOut, folds_of

QUICK = {"preset": "smoke", "images": 16, "validations": 1}


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 40)), min_size=1), st.integers(2, 10))
def test_patients_who_share_a_photograph_share_a_fold_in_any_order(rows, count):
    table = pd.DataFrame(
        {
            "patient": f"P-{patient:03}",
            "fingerprint": np.random.default_rng(photo).bytes(DIGITS).hex(),
        }
        for patient, photo in rows
    )
    folds = folds_of(table, count)
    assert set(folds.values()) <= set(range(1, count + 1))
    assert table["patient"].map(folds).groupby(table["fingerprint"]).nunique().max() == 1
    assert folds_of(table[::-1], count) == folds


def test_a_patient_s_fold_is_the_same_in_every_set_and_spelling():
    folds = folds_of(pd.DataFrame({"patient": [f"P-{n:04}" for n in range(2000)]}), 5)
    assert all(350 < size < 450 for size in pd.Series(folds).value_counts())
    others = folds_of(pd.DataFrame({"patient": [f"p{n}" for n in range(0, 2000, 7)]}), 5)
    assert list(others.values()) == list(folds.values())[::7]


def test_the_folds_of_oct_scans_divide_all_but_the_test_volumes(scans):
    whole, held = VolumeSet(scans).table, []
    for fold in ("1/3", "2/3", "3/3"):
        volumes = VolumeSet(scans)
        ((_, rows),) = HeldOut([volumes], fold).rows
        assert sorted([*rows["id"], *volumes.table["id"]]) == sorted(whole["id"])
        held += list(rows["id"])
    assert sorted(held) == sorted(whole["id"][whole["split"] != "test"])


@pytest.mark.parametrize("fold", ["0/5", "6/5", "1/1", "3", "1/1000"])
def test_a_fold_is_k_of_n(fold, data, tmp_path):
    with pytest.raises(UserError, match="write it as K/N"):
        train("grader", data=data, fold=fold, out=tmp_path, **QUICK)


def test_fine_tuning_needs_a_parent_that_has_not_seen_the_fold(trained, data, tmp_path):
    options = {"data": data, "fold": "1/2", **QUICK}
    with pytest.raises(UserError, match="Nobody in fold 1/2 could be scored"):
        train("grader", init=trained("grader"), out=tmp_path / "refused", **options)

    shared = shutil.copytree(trained("grader"), tmp_path / "shared")
    shutil.rmtree(shared / "patient_data")
    run = train("grader", init=shared, out=tmp_path / "run", **options)
    unstated = grade(run, data=data, out=tmp_path / "unstated")
    assert json_of(unstated / "metrics.json")["images"] == 0
    stated = grade(run, data=data, other_cohort=True, out=tmp_path / "stated")
    table = table_of(data).query("split != 'test'")
    held_out = table["patient"].map(folds_of(table, 2)) == 1
    assert json_of(stated / "metrics.json")["images"] == held_out.sum() > 0
    with pytest.raises(UserError, match='fold was "1/2" and is now null'):
        train("grader", init=shared, data=data, out=run, **QUICK)
