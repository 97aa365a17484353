from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scanners import scan, write_volumes
from scipy import stats
from support import json_of

from hpc_retina import assess
from hpc_retina.tasks.oct_thickness.change import fit_trend


@given(st.lists(st.integers(0, 100), min_size=3, max_size=8, unique=True), st.integers(0, 99))
def test_a_trend_is_the_least_squares_line(months, seed):
    days = 30.0 * np.array(months)
    values = np.random.default_rng(seed).normal(300, 5, len(days))
    trend, line = fit_trend(days, values), stats.linregress(days / 365.25, values)
    assert (trend["change_per_year"], trend["standard_error"]) == pytest.approx(
        (line.slope, line.stderr)
    )


def test_scans_of_one_day_are_one_visit():
    assert fit_trend(np.array([0.0, 0, 1, 400]), np.array([300, 310, 290, np.nan])) is None
    trend = fit_trend(np.array([0.0, 0, 730.5]), np.array([300.0, 310, 295]))
    assert (trend["visits"], trend["first"], trend["change_per_year"]) == (2, 305, -5)


def test_each_eye_gets_its_own_change_per_year(tmp_path):
    def visit(seed, eye, days, um_per_year):
        volume = scan("circle", eye, seed)
        lines = volume.boundaries.copy()
        lines[:, 0] -= um_per_year * days / 365.25 / volume.spacing.axial_um
        row = {**volume.row, "visit_days": days}
        lines = lines[:, :2]
        names = volume.boundary_names[:2]
        return replace(
            volume, id=f"{seed}{eye}{days}", boundaries=lines, boundary_names=names, row=row
        )

    volumes = [visit(seed, "right", days, -seed) for seed in range(5) for days in (400, 0, 900)]
    volumes += [visit(0, "left", 0, 50), visit(0, "left", 30, 50), visit(1, "left", 0, 0)]
    out = assess(write_volumes(tmp_path / "set", volumes), out=tmp_path / "out")
    table = pd.read_csv(out / "change.csv").query("sector == 'superior'")
    assert table["change_per_year"].tolist() == pytest.approx([0, -1, -2, -3, -4, 50], abs=0.01)
    assert table["follow_up_days"].tolist() == [900] * 5 + [30]
    (group,) = json_of(out / "metrics.json")["change"]
    mean = group["layers"]["ILM to NFL/GCL"]["superior"]
    assert (mean["eyes"], mean["value"]) == (5, pytest.approx(-2, abs=0.01))
    assert (
        mean["low"] < -2 < mean["high"] and "Change per year" in (out / "report.html").read_text()
    )
    assert pd.read_csv(out / "thickness.csv")["visit_days"].tolist()[:3] == [400, 0, 900]
